"""Scores the best models of runs again, for `compare` and `sweep`."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from train_entry.commands.loaded_model import LoadedModel
from train_entry.commands.models import ModelRequest, find_model
from train_entry.commands.prediction.inputs import paths_to_predict
from train_entry.console import ProgressLog, quietly
from train_entry.data.streams import Examples
from train_entry.errors import InputError
from train_entry.runs.folder import RunFolder
from train_entry.runs.starting.identity import data_identity
from train_entry.storage import Location
from train_entry.storage.scratch import scratch_folder
from train_entry.tasks.base import StreamingSpec, Task, encode_split


def score_runs(
    runs: Sequence[RunFolder], split: str, resampled_metrics: list[str], overrides: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Scores each run's model in turn."""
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
    loaded = LoadedModel(found, Location(str(scratch / "cache")), request.overrides.get("train.device"))
    data = encode_split(loaded.task, examples, training=False)
    identities = [data_identity(path, f"data.{request.split}") for path in paths_to_predict(found)]
    if not resampled_metrics:
        return {"scores": loaded.evaluator.evaluate(data), "data": identities}
    scores, samples = loaded.evaluator.bootstrap(data)
    return {
        "data": identities,
        "scores": scores,
        "samples": {name: [each.get(name) for each in samples] for name in resampled_metrics},
        "examples": [len(data), _digest(loaded.task, examples)],
    }


def _digest(task: Task, examples: Examples) -> str:
    hasher = hashlib.sha256()
    for example in examples if isinstance(task, StreamingSpec) else ():
        hasher.update(json.dumps(task.sample(example), default=str).encode())  # type: ignore[attr-defined]
    return hasher.hexdigest()
