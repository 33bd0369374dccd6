"""The verbs that read a run folder."""

import json
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from launcher.cli.options import Assignments, Json, Run, hand_over, overrides
from train_entry.console import print_columns
from train_entry.errors import InputError, listed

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
def status(run: Run, assignments: Assignments = None, as_json: Json = False) -> None:
    """Show a run's state, step and best score."""
    from launcher.locating import find_run

    folder = find_run(run, overrides(assignments))
    found = folder.status()
    if found is None:
        raise InputError(f"{folder.root} has no record of an attempt.")
    if as_json:
        print(json.dumps(found.model_dump(mode="json", exclude={"format"})))
        return
    best = found.best
    rows = {
        "state": found.state,
        "step": f"{found.step} of {found.total_steps}" if found.total_steps else str(found.step),
        "time left": found.seconds_left and f"{found.seconds_left / 60:.1f} min",
        "attempts": str(found.attempts),
        "best": best and f"{best.metric} {best.value:.6g} at step {best.step}",
        "job": found.job,
        "reason": found.reason,
    }
    print_columns([row for row in rows.items() if row[1]])


@verbs.command()
def metrics(
    run: Run,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the curves, as .png, .svg or .pdf.")] = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Print every step and validation, as JSON Lines."""
    from launcher import plotting
    from launcher.locating import find_run
    from train_entry.runs.history import json_line
    from train_entry.storage import Location

    rows = find_run(run, overrides(assignments)).history()
    if plot:
        plotting.plot(rows, Location.parse(plot))
    else:
        sys.stdout.writelines(map(json_line, rows))


@verbs.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...")], assignments: Assignments = None, as_json: Json = False
) -> None:
    """Table the best scores of runs beside the keys that differ."""
    from launcher import comparing
    from launcher.locating import find_run

    rows = comparing.compare({run: find_run(run, overrides(assignments)) for run in runs})
    if as_json:
        print(json.dumps(rows))
    else:
        print_columns(comparing.as_table(rows))


@verbs.command()
def evaluate(
    run: Run,
    data: DataFile = None,
    model: Model = None,
    split: Annotated[Split, typer.Option(help="Which of the experiment's data to score.")] = Split.val,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Score the best model."""
    _infer(run, assignments, data, model, verb="evaluate", split=split, as_json=as_json)


@verbs.command()
def predict(
    run: Run,
    data: DataFile = None,
    model: Model = None,
    split: Annotated[Split, typer.Option(help="Which of the experiment's data to use without --data.")] = Split.test,
    gif: Annotated[
        str | None, typer.Option(metavar="DIR", help="Draw each predicted pose, beside its reference.")
    ] = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Print each input beside the best model's prediction, as JSON Lines."""
    _infer(run, assignments, data, model, verb="predict", split=split, as_json=True, gif=gif)


@verbs.command()
def download(
    run: Run,
    target: Annotated[str, typer.Argument(metavar="DIR", help="A folder that is new, empty, or an earlier download.")],
    assignments: Assignments = None,
) -> None:
    """Fetch the best model, checked against its hashes."""
    from launcher.locating import find_run
    from train_entry.runs.model_card import CARD
    from train_entry.storage import Location

    models = find_run(run, overrides(assignments)).models
    folder = Location.parse(target, models.root.endpoint)
    present = folder.names()
    if CARD not in present and (clashes := [name for name in models.current().files if name in present]):
        raise InputError(f"{folder} already holds {listed(clashes)}. Choose another folder.")
    models.fetch(folder)
    print_columns([(folder,)])


def _infer(run: str, assignments: list[str] | None, data: str | None, model: str | None, **options: Any) -> None:
    from launcher.locating import find_model
    from train_entry.storage import Location

    changes = overrides(assignments)
    root = Location(run) if model else find_model(run, changes)
    file = data and Location.parse(data).url
    request = {
        "run": root.url,
        "endpoint": root.endpoint,
        "overrides": changes,
        "data": file,
        "model": model,
        **options,
    }
    hand_over("train_entry.inference", request)
