"""`validate --data` shows the data as the model will get it."""

import json
import subprocess
import sys
from typing import Any

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import InputError
from train_entry.tasks.description import describe_splits
from train_entry.tasks.registry import spec_of
from train_entry.tasks.streaming import StreamingSpec


def describe_data(experiment: Experiment) -> dict[str, dict[str, Any]]:
    """Reads the data, and returns the counts, the lengths and the first examples of each split."""
    spec = spec_of(experiment)
    splits = describe_splits(spec)
    if isinstance(spec, StreamingSpec) and spec.has_tokenizer:
        for name, facts in _tokenized(experiment).items():
            sample = splits[name].pop("sample")
            for key in ("pieces", "target_pieces"):
                for example, pieces in zip(sample, facts.pop(key, ()), strict=False):
                    example[key] = pieces
            if "rendered" in facts:
                sample[0]["rendered"] = facts.pop("rendered")
            for warning in facts.pop("warnings", ()):
                log.warning("%s", warning)
            splits[name] |= facts | {"sample": sample}
    return splits


def _tokenized(experiment: Experiment) -> dict[str, dict[str, Any]]:
    """Returns what only the tokenizer can tell. One that cannot be loaded here may still be within the pods' reach."""
    command = [sys.executable, "-P", "-m", "train_entry.commands.preview", json.dumps(experiment.to_dict())]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    result: dict[str, Any] = (
        {"error": "tokenizing failed."} if done.returncode else json.loads(done.stdout.splitlines()[-1])
    )
    if "bad_data" in result:
        raise InputError(result["bad_data"])
    if "error" in result:
        log.warning("Pieces and lengths are not shown: %s", result["error"])
    return dict(result.get("splits", {}))
