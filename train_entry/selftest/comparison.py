"""Judges a self-test's stored runs: their losses, their weights and their own checks. This module imports no torch."""

from typing import Any

import numpy as np
import safetensors

from train_entry.runs.folder import RunFolder
from train_entry.selftest.results import TRAININGS, Result
from train_entry.selftest.workspace import Workspace

# Sums in another order stay far below these. A sum that lacks one of eight ranks is off by over a tenth.
_TOLERANCES = {"fp32": 1e-3, "bf16": 2e-2, "fp16": 2e-2}
_COMPARED = (("train", "loss"), ("train", "gradient_norm"), ("val", "loss"))


def reference_name(training: str) -> str:
    """Returns the name of the run on one process that a training is held to."""
    return f"one process, {training.partition(',')[0]}, {'exact' if 'exact' in training else 'plain'}"


REFERENCES = tuple(dict.fromkeys(map(reference_name, TRAININGS)))


def compare_with_one_process(workspace: Workspace, name: str, training: str, processes: int) -> Result:
    """Holds an exact run to the same bits, and any other to a tolerance."""
    run, reference = workspace.run(name), workspace.run(reference_name(training))
    ours, theirs = run.history(), reference.history()
    if (counts := {row["processes"] for row in ours if row["split"] == "train"}) != {processes}:
        return Result(result="failed", detail=f"its steps were made by {sorted(counts)} processes, not {processes}")
    tolerance, largest = 0.0 if "exact" in training else _TOLERANCES[precision_of(reference)], 0.0
    for split, key in _COMPARED:
        found, expected = ({row["step"]: row[key] for row in rows if row["split"] == split} for rows in (ours, theirs))
        for step, value in expected.items():
            if step in found and found[step] == value:  # a step that overflowed in fp16 has no norm in either
                continue
            difference = abs(np.float64(found.get(step)) / np.float64(value) - 1)
            if not difference < tolerance:
                detail = f"the {split} {key} of step {step} is {found.get(step)}, and {value} on one process"
                return Result(result="failed", detail=detail)
            largest = max(largest, float(difference))
    if tolerance:
        detail = f"within {largest:.1g} of one process (limit {tolerance:g})"
        return Result(detail=detail, figures={"difference": largest})
    weights, expected_weights = _weights(run), _weights(reference)
    if others := sorted(key for key in weights | expected_weights if weights.get(key) != expected_weights.get(key)):
        return Result(result="failed", detail=f"the exported {others[0]} has other bits than on one process")
    return Result(detail="the same bits as one process")


def check_fast_paths(workspace: Workspace) -> Result:
    """Returns whether every run compared its fast path with the stock model, and kept it."""
    names = [*REFERENCES, *TRAININGS]
    for name in names:
        checkpoint = workspace.run(name).checkpoints.newest()
        progress = checkpoint.state["progress"] if checkpoint else {}
        if not progress.get("fast_path_checked_on"):
            return Result(result="failed", detail=f"the run ({name}) did not check it")
        if not progress["fast_path"]:
            return Result(result="failed", detail=f"it differs from the stock model in ({name}). The log says how")
    return Result(detail=f"it matches the stock model in all {len(names)} runs")


def precision_of(run: RunFolder) -> str:
    return str(run.record_to_continue().build.precision)


def _weights(run: RunFolder) -> dict[str, Any]:
    """Returns the type, the shape and the bytes of each tensor in the run's `model/`."""
    return dict(safetensors.deserialize((run.root / "model/model.safetensors").read()))
