"""Defines the verbs that read a run folder."""

import json
import sys
from collections import Counter
from typing import Annotated

import typer

from launcher.cli.options import Assignments, Json, KubeContext, Namespace, RunArgument, locator
from train_entry.console import print_columns

verbs = typer.Typer()


@verbs.command()
def status(
    run: RunArgument,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Show a run's state, step and best score, and why it waits or failed."""
    from launcher.actions.jobs.following import status_of

    current, pods = status_of(locator(assignments, context, namespace), run)
    if as_json:
        print(json.dumps(current.public_fields() | {"pods": pods}))
        return
    best = current.best
    rows = {
        "state": current.state,
        "step": f"{current.step} of {current.total_steps}" if current.total_steps else str(current.step),
        "time left": current.seconds_left and f"{current.seconds_left / 60:.1f} min",
        "nodes": current.nodes and f"{current.nodes} training",
        "goodput": current.goodput and _goodput_in_words(current.goodput, current.lost_seconds),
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
def metrics(
    run: RunArgument,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the curves, as .png, .svg or .pdf.")] = None,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Print every step and validation, as JSON Lines."""
    from launcher.actions.runs import plotting
    from train_entry.runs.history import json_line
    from train_entry.storage import Location

    rows = locator(assignments, context, namespace).run_folder(run).iter_history()
    if plot:
        plotting.plot(rows, Location.parse(plot))
    else:
        sys.stdout.writelines(map(json_line, rows))
