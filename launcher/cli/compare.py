"""Defines the `compare` verb."""

import json
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import Assignments, Json, KubeContext, Namespace, locator
from train_entry.console import print_columns
from train_entry.errors import InputError

if TYPE_CHECKING:
    from launcher.actions.runs.locating import Locator
    from train_entry.storage import Location

verbs = typer.Typer()


class HeldOut(StrEnum):
    val = "val"
    test = "test"


class TableFormat(StrEnum):
    text = "text"
    csv = "csv"
    markdown = "markdown"
    latex = "latex"


@verbs.command()
def compare(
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
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the curves, as .png, .svg or .pdf.")] = None,
    by: Annotated[str | None, typer.Option(metavar="KEY", help="Draw the scores against this key instead.")] = None,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Table the scores of runs, or a sweep's means over its seeds, beside the keys that differ."""
    from launcher.actions.comparing.runs import as_table
    from launcher.actions.comparing.runs import compare as compare_runs

    if by and not plot:
        raise InputError("--by is for the picture. Add --plot FILE.")
    if as_json and table_format:
        raise InputError("--json and --format each choose the output. Give only one of them.")
    run_locator, is_plain = (
        locator(assignments, context, namespace),
        not (split or metrics or baseline or table_format or plot),
    )
    sweep = _sweep_among(runs, run_locator, is_plain)
    folders = {} if sweep else {run: run_locator.run_folder(run) for run in runs}
    if is_plain and not sweep:
        rows = compare_runs(folders)
        if as_json:
            print(json.dumps(rows))
        else:
            print_columns(as_table(rows))
        return

    from launcher.actions.comparing import plots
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
    rows = score_settings(settings, names, str(split or HeldOut.val), baseline, run_locator.overrides)
    if as_json:
        print(json.dumps(rows))
    else:
        print_table(rows, "variant" if sweep else "run", table_format or TableFormat.text)
    if plot and by:
        plots.plot_against(settings, rows, by, Location.parse(plot), is_sweep=sweep is not None)
    elif plot:
        plots.plot_curves(settings, names, Location.parse(plot))


def print_table(rows: list[dict[str, Any]], heading: str, table_format: TableFormat) -> None:
    from launcher.actions.comparing import tables

    writers = {"csv": tables.as_csv, "markdown": tables.as_markdown, "latex": tables.as_latex}
    if table_format in writers:
        sys.stdout.write(writers[table_format](rows, heading))
    else:
        print_columns(tables.as_text(rows, heading))


def _sweep_among(runs: list[str], run_locator: "Locator", prefers_run: bool) -> "Location | None":
    """Returns the output of the sweep that is meant, if one is. An output may hold both a sweep and a run."""
    from train_entry.runs.folder import RunFolder

    outputs = [run_locator.locate(run).output for run in runs]
    sweeps = [each for each in outputs if each.kind() == "directory" and (each / "sweep.json").exists()]
    if prefers_run or len(runs) > 1:
        sweeps = [each for each in sweeps if not RunFolder(each).exists()]
    if sweeps and len(runs) > 1:
        raise InputError(f"{sweeps[0]} is a sweep, which is compared by itself. Name it alone, or name its trials.")
    return next(iter(sweeps), None)
