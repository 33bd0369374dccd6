"""A progress bar, where there is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from train_entry.supervision.vitals import Vitals


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[Vitals | None], None]]:
    """Yields the function that redraws it."""
    if not sys.stderr.isatty():
        yield lambda vitals: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "{task.fields[detail]}")
    console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False)
    with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None, detail="")

        def show(vitals: Vitals | None) -> None:
            if vitals and vitals.training:
                bar.update(task, completed=vitals.step, total=vitals.total_steps)
                bar.update(task, description=f"epoch {vitals.epoch:.2f}", detail=_detail(vitals))
            bar.refresh()

        yield show


def _detail(vitals: Vitals) -> str:
    if not vitals.losses or vitals.seconds_left is None:
        return ""
    minutes, seconds = divmod(round(vitals.seconds_left), 60)
    return f"loss {vitals.losses['loss']:.4g}  {minutes // 60}:{minutes % 60:02d}:{seconds:02d} left"
