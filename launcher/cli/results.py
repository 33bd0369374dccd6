"""Defines the verbs that read a run folder."""

import json
import sys
from collections import Counter
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import Assignments, Json, KubeContext, Namespace, RunArgument, exec_module, locator
from train_entry.console import print_columns

if TYPE_CHECKING:
    from launcher.actions.locating import Locator

verbs = typer.Typer()


class Split(StrEnum):
    train = "train"
    val = "val"
    test = "test"


DataFile = Annotated[str | None, typer.Option("--data", metavar="FILE", help="A data file, in place of a split.")]
Model = Annotated[
    str | None, typer.Option("--model", help="A fine-tuned model's hub name or folder. RUN is then an experiment file.")
]


@verbs.command()
def status(
    run: RunArgument,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Show a run's state, step and best score, and why it waits or failed."""
    from launcher.actions.following import status_of

    current, pods = status_of(locator(assignments, context, namespace), run)
    if as_json:
        print(json.dumps(current.model_dump(mode="json", exclude={"format"}) | {"pods": pods}))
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
    from launcher.actions import plotting
    from train_entry.runs.history import json_line
    from train_entry.storage import Location

    rows = locator(assignments, context, namespace).run_folder(run).history()
    if plot:
        plotting.plot(rows, Location.parse(plot))
    else:
        sys.stdout.writelines(map(json_line, rows))


@verbs.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...")],
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Table the best scores of runs beside the keys that differ."""
    from launcher.actions import comparing

    run_locator = locator(assignments, context, namespace)
    rows = comparing.compare({run: run_locator.run_folder(run) for run in runs})
    if as_json:
        print(json.dumps(rows))
    else:
        print_columns(comparing.as_table(rows))


@verbs.command()
def evaluate(
    run: RunArgument,
    data: DataFile = None,
    model: Model = None,
    split: Annotated[Split, typer.Option(help="Which of the experiment's data to score.")] = Split.val,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Score the best model."""
    _infer(run, locator(assignments, context, namespace), data, model, verb="evaluate", split=split, as_json=as_json)


@verbs.command()
def predict(
    run: RunArgument,
    data: DataFile = None,
    model: Model = None,
    split: Annotated[Split, typer.Option(help="Which of the experiment's data to use without --data.")] = Split.test,
    gif: Annotated[
        str | None, typer.Option(metavar="DIR", help="Draw each predicted pose, beside its reference.")
    ] = None,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Print each input beside the best model's prediction, as JSON Lines."""
    _infer(
        run, locator(assignments, context, namespace), data, model, verb="predict", split=split, as_json=True, gif=gif
    )


@verbs.command()
def download(
    run: RunArgument,
    target: Annotated[str, typer.Argument(metavar="DIR", help="A folder that is new, empty, or an earlier download.")],
    merge: Annotated[
        bool, typer.Option("--merge", help="Add a LoRA adapter into its base, for a plain model.")
    ] = False,
    assignments: Assignments = None,
    context: KubeContext = None,
    namespace: Namespace = None,
) -> None:
    """Fetch the best model, checked against its hashes."""
    from launcher.actions.downloading import download_model
    from train_entry.storage import Location

    run_locator = locator(assignments, context, namespace)
    source = run_locator.run_folder(run)
    folder = Location.parse(target, source.root.endpoint)
    download_model(source, folder, merge, run_locator.overrides)
    print_columns([(folder,)])


def _infer(run: str, run_locator: "Locator", data: str | None, model: str | None, **options: Any) -> None:
    from train_entry.storage import Location

    root = Location(run) if model else run_locator.model(run)
    file = data and Location.parse(data).escaped()
    request = {
        "run": root.url,
        "endpoint": root.endpoint,
        "overrides": run_locator.overrides,
        "data": file,
        "model": model,
        **options,
    }
    exec_module("train_entry.commands.inference", request)
