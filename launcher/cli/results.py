"""Defines the verbs that show the state and the scores of runs."""

import json
import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from launcher.actions.sweeping import SWEEP_FILE
from launcher.cli.options import Json, RunArgument, with_locator
from train_entry.console import print_columns
from train_entry.errors import InputError

if TYPE_CHECKING:
    from launcher.actions.runs.locating import Locator
    from train_entry.storage import Location

verbs = typer.Typer()

Plot = Annotated[str | None, typer.Option(metavar="FILE", help="Draw the curves, as .png, .svg or .pdf.")]
HeldOut = Literal["val", "test"]
TableFormat = Literal["text", "csv", "markdown", "latex"]


@verbs.command()
@with_locator
def status(locator: "Locator", run: RunArgument, as_json: Json = False) -> None:
    """Show a run's state, step and best score, and why it waits or failed."""
    from launcher.actions.jobs.following import status_of

    current, pods, chosen = status_of(locator, run)
    precision, base_dtype = chosen.get("train.precision"), chosen.get("model.dtype")
    if as_json:
        print(json.dumps(current.public_fields() | {"precision": precision, "base_dtype": base_dtype, "pods": pods}))
        return
    best = current.best
    rows = {
        "state": current.state,
        "step": f"{current.step} of {current.total_steps}" if current.total_steps else str(current.step),
        "time left": current.seconds_left and f"{current.seconds_left / 60:.1f} min",
        "nodes": current.nodes and f"{current.nodes} training",
        "goodput": current.goodput and _goodput_in_words(current.goodput, current.lost_seconds),
        "precision": f"{precision}, with the frozen model in {base_dtype}" if base_dtype else precision,
        "attempts": str(current.attempts),
        "best": best and f"{best.metric} {best.value:.6g} at step {best.step}",
        "owner": current.owner,
        "job": current.job,
        "pods": ", ".join(f"{count} {phase.lower()}" for phase, count in Counter(p["phase"] for p in pods).items()),
        "reason": current.reason,
    }
    print_columns([row for row in rows.items() if row[1]])


def _goodput_in_words(goodput: float, lost_seconds: dict[str, float]) -> str:
    lost = ", ".join(f"{cause} {seconds:,.0f} s" for cause, seconds in lost_seconds.items() if seconds >= 0.5)
    return f"{goodput:.0%}" + (f" (lost: {lost})" if lost else "")


@verbs.command()
@with_locator
def metrics(locator: "Locator", run: RunArgument, plot: Plot = None, as_json: Json = False) -> None:
    """Print every step and validation, as JSON Lines."""
    from launcher.actions.runs import plotting
    from train_entry.runs.history import json_line
    from train_entry.storage import Location

    rows = locator.run_folder(run).iter_history()
    if plot:
        plotting.plot(rows, Location.parse(plot))
    else:
        sys.stdout.writelines(map(json_line, rows))


@verbs.command()
@with_locator
def compare(
    locator: "Locator",
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, or one sweep.")],
    split: Annotated[HeldOut | None, typer.Option(help="The data to score each best model on; by default val.")] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option("--metric", help="A metric to show; by default validation.metric. Repeat it for more."),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A variant or run to give each difference from, with its interval."),
    ] = None,
    table_format: Annotated[TableFormat | None, typer.Option("--format", help="By default text.")] = None,
    plot: Plot = None,
    by: Annotated[str | None, typer.Option(metavar="KEY", help="Draw the scores against this key instead.")] = None,
    as_json: Json = False,
) -> None:
    """Table the scores of runs, or a sweep's means over its seeds, beside the keys that differ."""
    from launcher.actions.comparing.runs import as_table, compare_runs

    if by and not plot:
        raise InputError("--by is for the picture. Add --plot FILE.")
    if as_json and table_format:
        raise InputError("--json and --format each choose the output. Give only one of them.")
    is_plain = not (split or metrics or baseline or table_format or plot)
    sweep = _sweep_among(runs, locator, is_plain)
    folders = {} if sweep else {run: locator.run_folder(run) for run in runs}
    if is_plain and not sweep:
        rows = compare_runs(folders)
        if as_json:
            print(json.dumps(rows))
        else:
            print_columns(as_table(rows))
        return

    from launcher.actions.comparing import plots, tables
    from launcher.actions.comparing.scores import chosen_metrics, score_settings
    from launcher.actions.comparing.settings import settings_of_runs, settings_of_sweep
    from launcher.actions.runs.plotting import check_can_plot
    from train_entry.storage import Location

    settings = settings_of_sweep(sweep) if sweep else settings_of_runs(folders)
    if plot:
        check_can_plot(Location.parse(plot))
    if by:
        plots.check_key_differs(settings, by)
    names = chosen_metrics(settings, metrics or [])
    rows = score_settings(settings, names, split or "val", baseline, locator.overrides)
    if as_json:
        print(json.dumps(rows))
    else:
        tables.print_table(rows, "variant" if sweep else "run", table_format or "text")
    if plot and by:
        plots.plot_against(settings, rows, by, Location.parse(plot), is_sweep=sweep is not None)
    elif plot:
        plots.plot_curves(settings, names, Location.parse(plot))


def _sweep_among(runs: list[str], locator: "Locator", prefers_run: bool) -> "Location | None":
    """Returns the output of the sweep that is meant, if one is. An output may hold both a sweep and a run."""
    from train_entry.runs.folder import RunFolder

    outputs = [locator.locate(run).output for run in runs]
    sweeps = [each for each in outputs if each.kind() == "directory" and (each / SWEEP_FILE).exists()]
    if prefers_run or len(runs) > 1:
        sweeps = [each for each in sweeps if not RunFolder(each).exists()]
    if sweeps and len(runs) > 1:
        raise InputError(f"{sweeps[0]} is a sweep, which is compared by itself. Name it alone, or name its trials.")
    return next(iter(sweeps), None)
