"""Runs `evaluate` and `predict`, in a process of their own, since the launcher imports no torch."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from train_entry.commands.models import ModelRequest, find_model
from train_entry.commands.prediction.columns import RowMaker
from train_entry.commands.requests import serve_request
from train_entry.console import print_columns
from train_entry.data.streams import Examples
from train_entry.errors import InputError
from train_entry.gc_settings import collect_garbage_rarely
from train_entry.runs.history import json_line
from train_entry.storage import Location
from train_entry.storage.scratch import scratch_folder
from train_entry.tasks.base import Task, encode_split
from train_entry.tasks.capabilities import Animates, Reports
from train_entry.tasks.registry import task_class


class Request(ModelRequest):
    """The arguments of `evaluate` or `predict`, as the launcher passes them."""

    verb: Literal["evaluate", "predict"]
    as_json: bool
    report: bool = False
    gif: str | None = None


def serve(request: Request, scratch: Path) -> None:
    """Loads the model, and prints its scores or its predictions. `scratch` takes a run's model and the shards."""
    labelled = request.verb == "evaluate"
    found = find_model(request, scratch / "model", labelled)
    examples = found.examples(labelled)

    # Only now, so that a mistake above is reported without the wait for torch.
    from train_entry.commands.loaded_model import LoadedModel

    if request.report and not issubclass(task_class(found.experiment.task), Reports):
        raise InputError("--report: this task chooses no labels to report on.")
    loaded = LoadedModel(found, Location(str(scratch / "cache")), request.overrides.get("train.device"))
    task, evaluator = loaded.task, loaded.evaluator
    if labelled:
        totals = evaluator.totals(encode_split(task, examples, training=False))
        report = task.report(totals[-1]) if request.report and isinstance(task, Reports) else {}
        _print_scores(evaluator.scores(totals), report, request.as_json)
        return
    predictions = evaluator.predictions(task.encode_for_prediction(examples))
    if request.gif:
        predictions = _with_gifs(task, examples, predictions, Location.parse(request.gif, request.endpoint))
    maker = RowMaker(task, examples)
    sys.stdout.writelines(json_line(maker.row(*pair)) for pair in zip(examples, predictions, strict=True))


def _print_scores(scores: dict[str, float], report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        sys.stdout.write(json_line(scores | report))
        return
    print_columns([(name, f"{value:.6g}") for name, value in scores.items()])
    if by_label := report.get("report"):
        print()
        rows = [
            [label, *(f"{value:.4f}" if name != "support" else value for name, value in each.items())]
            for label, each in by_label.items()
        ]
        print_columns([["label", "precision", "recall", "f1", "support"], *rows])
    if confusion := report.get("confusion"):
        print()
        rows = [[label, *counts] for label, counts in zip(report["report"], confusion, strict=True)]
        print_columns([["gold \\ predicted", *report["report"]], *rows])


def _with_gifs(
    task: Task, examples: Examples, predictions: Iterator[dict[str, Any]], folder: Location
) -> Iterator[dict[str, Any]]:
    if not isinstance(task, Animates):
        raise InputError("--gif: this model predicts nothing that can be drawn.")
    for number, example, prediction in zip(itertools.count(1), examples, predictions):
        file = folder / f"{number:05d}.gif"
        file.write(task.animate(example, prediction))
        yield prediction | {"gif": file.url}


def _serve(values: dict[str, Any]) -> None:
    collect_garbage_rarely()
    with scratch_folder() as scratch:
        serve(Request.model_validate(values), scratch)


if __name__ == "__main__":
    serve_request(_serve)
