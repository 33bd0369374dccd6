"""Runs trained models in this process, for `evaluate`, `predict` and `compare`."""

import contextlib
import hashlib
import itertools
import json
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from train_entry.commands.models import FoundModel, ModelRequest, find_model
from train_entry.commands.prediction.columns import RowMaker
from train_entry.commands.prediction.inputs import paths_to_predict
from train_entry.console import ProgressLog, discard_stdout, print_columns, quietly
from train_entry.data.streams import Examples
from train_entry.errors import InputError
from train_entry.gc_settings import importing_torch
from train_entry.runs.folder import RunFolder
from train_entry.runs.history import json_line
from train_entry.runs.starting.identity import data_identity
from train_entry.storage import Location
from train_entry.storage.scratch import scratch_folder
from train_entry.tasks.base import HeadTask, Task
from train_entry.tasks.capabilities import Animates
from train_entry.tasks.registry import spec_of, task_class
from train_entry.tasks.specs import StreamingSpec

if TYPE_CHECKING:
    from train_entry.commands.loaded_model import LoadedModel


def print_scores(request: ModelRequest, report: bool, as_json: bool) -> None:
    """Prints the model's scores and, with `report`, each label's scores and the confusion matrix."""
    with scratch_folder() as scratch:
        found = find_model(request, scratch / "model", labelled=True)
        examples = found.examples(labelled=True)
        spec = spec_of(found.experiment)
        if report and not (isinstance(spec, StreamingSpec) and spec.label_columns()):
            raise InputError("--report: this task chooses no labels to report on.")
        loaded = load_model(found, request, scratch)
        with loaded.computing():
            scores, totals = loaded.scored_split(examples).scores_and_totals()
        by_label = loaded.task.objective.report(totals[-1]) if report and isinstance(loaded.task, HeadTask) else {}
    with _until_pipe_closes():
        if as_json:
            sys.stdout.write(json_line(scores | by_label))
        else:
            _print_tables(scores, by_label)


def print_predictions(request: ModelRequest, gif: str | None = None) -> None:
    """Prints each example beside its prediction, as JSON Lines. `gif` is a folder for a picture of each."""
    with scratch_folder() as scratch:
        found = find_model(request, scratch / "model", labelled=False)
        examples = found.examples(labelled=False)
        loaded = load_model(found, request, scratch)
        with loaded.computing(), _until_pipe_closes():
            predictions = loaded.evaluator.predictions(loaded.task.encode_for_prediction(examples))
            if gif:
                predictions = _with_gifs(loaded.task, examples, predictions, Location.parse(gif, request.endpoint))
            maker = RowMaker(loaded.task, examples)
            sys.stdout.writelines(json_line(maker.row(*pair)) for pair in zip(examples, predictions, strict=True))


def score_runs(
    runs: Sequence[RunFolder], split: str, resampled_metrics: list[str], overrides: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Scores each run's best model in turn."""
    keys = {key: value for key, value in overrides.items() if key not in ("name", "output")}
    progress, results = ProgressLog(), []
    with scratch_folder() as scratch, quietly():  # each run would repeat what its training has said
        for number, run in enumerate(runs, start=1):
            progress.update("Scoring run %d of %d.", number, len(runs))
            request = ModelRequest(run=run.root.url, endpoint=run.root.endpoint, overrides=keys, split=split)
            try:
                results.append(_score(request, resampled_metrics, scratch))
            except InputError as error:
                raise InputError(f"{request.run}: {error}") from None
    return results


def _score(request: ModelRequest, resampled_metrics: list[str], scratch: Path) -> dict[str, Any]:
    """Returns a run's scores, those of `resampled_metrics` on each resample, and digests of what was scored."""
    shutil.rmtree(scratch / "model", ignore_errors=True)
    found = find_model(request, scratch / "model", labelled=True)
    examples = found.examples(labelled=True)
    loaded = load_model(found, request, scratch)
    with loaded.computing():
        split = loaded.scored_split(examples)
        identities = [data_identity(path, f"data.{request.split}") for path in paths_to_predict(found)]
        if not resampled_metrics:
            return {"scores": split.scores(), "data": identities}
        scores, samples = split.bootstrap()
    return {
        "data": identities,
        "scores": scores,
        "samples": {name: [each.get(name) for each in samples] for name in resampled_metrics},
        "examples": [len(split), _digest(loaded.task, examples)],
    }


def _digest(task: Task, examples: Examples) -> str:
    hasher = hashlib.sha256()
    for example in examples if isinstance(task, StreamingSpec) else ():
        hasher.update(json.dumps(task.sample(example), default=str).encode())  # type: ignore[attr-defined]
    return hasher.hexdigest()


def load_model(found: FoundModel, request: ModelRequest, scratch: Path) -> "LoadedModel":
    """Returns the task with its model on the device."""
    # Imported only now, so that a mistake in the arguments is reported without the wait for torch.
    with importing_torch():
        from train_entry.commands.loaded_model import LoadedModel

        task_class(found.experiment.task)
    return LoadedModel(found, Location(str(scratch / "cache")), request.overrides.get("train.device"))


@contextlib.contextmanager
def _until_pipe_closes() -> Iterator[None]:
    """Ends the block without an error once the reader of stdout, such as `head`, has had enough."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        discard_stdout()


def _print_tables(scores: dict[str, float], report: dict[str, Any]) -> None:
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
