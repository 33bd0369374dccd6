"""A progress bar, where there is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from train_entry.supervision.reporting.stats import WorkerStats


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[Sequence[WorkerStats]], None]]:
    """Yields the function that redraws the bar from the first worker's numbers. It does nothing without a terminal."""
    if not sys.stderr.isatty():
        yield lambda workers: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "{task.fields[detail]}")
    console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False)
    with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None, detail="")

        def show(workers: Sequence[WorkerStats]) -> None:
            if workers and (stats := workers[0]).training:
                bar.update(task, completed=stats.step, total=stats.total_steps)
                bar.update(task, description=f"epoch {stats.epoch:.2f}", detail=_detail(stats))
            bar.refresh()

        yield show


def _detail(stats: WorkerStats) -> str:
    if not stats.losses or stats.seconds_left is None:
        return ""
    minutes, seconds = divmod(round(stats.seconds_left), 60)
    return f"loss {stats.losses['loss']:.4g}  {minutes // 60}:{minutes % 60:02d}:{seconds:02d} left"
