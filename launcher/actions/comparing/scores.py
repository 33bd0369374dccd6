"""Computes each setting's mean and spread, and its paired bootstrap interval against a baseline."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from launcher.actions.comparing.settings import Setting, baselines_of
from train_entry.commands.inference import score_runs
from train_entry.errors import InputError, quoted, suggestion
from train_entry.randomness import uniform
from train_entry.runs.folder import RunFolder

CONFIDENCE = 0.95

Scored = Mapping[str, Any]
"""One run's `scores`. If they are computed anew, it also has the identity of their `data`.

For a bootstrap it has their `samples` too, and a digest of the `examples`.
"""


def chosen_metrics(settings: Sequence[Setting], given: Sequence[str]) -> list[str]:
    """Returns the metrics of `--metric`, or else those that chose the runs' best models."""
    statuses = (run.status() for setting in settings for run in setting.runs)
    metrics = list(dict.fromkeys(given or (status.best.metric for status in statuses if status and status.best)))
    if not metrics:
        raise InputError("No run has a validation score yet.")
    return metrics


def score_settings(
    settings: list[Setting], metrics: list[str], split: str, baseline: str | None, overrides: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Returns a row for each setting. Each run is scored by the model that its validation chose."""
    baselines = baselines_of(settings, baseline) if baseline else [None] * len(settings)
    runs = [run for setting in settings for run in setting.runs]
    if split == "val" and not baseline:
        results: Sequence[Scored] = [{"scores": run.models.current().metrics} for run in runs]
    else:
        results = score_runs(runs, split, metrics if baseline else [], overrides)
    _check_are_known(metrics, [result["scores"] for result in results])
    by_run = {run.root.url: result for run, result in zip(runs, results, strict=True)}
    _check_share_their_data(settings, by_run, split)

    def scored(setting: Setting) -> list[Scored]:
        return [by_run[run.root.url] for run in setting.runs]

    def row(setting: Setting, other: Setting | None) -> dict[str, Any]:
        own, theirs = scored(setting), scored(other) if other else []
        if other and len({json.dumps(each["examples"]) for each in (*own, *theirs)}) > 1:
            raise InputError(
                f"--baseline: {setting.label} and {other.label} have other {split} examples, and cannot be paired."
            )
        return {
            "name": setting.name,
            "keys": setting.keys,
            "runs": [run.root.url for run in setting.runs],
            "planned": setting.planned,
            "split": split,
            "scores": {metric: summary(metric, own, theirs) for metric in metrics},
        }

    return list(map(row, settings, baselines))


def summary(metric: str, runs: Sequence[Scored], baseline: Sequence[Scored]) -> dict[str, Any]:
    """Returns the mean and the sample standard deviation over the runs, and the difference from the baseline."""
    values, theirs = _values(metric, runs), _values(metric, baseline)
    mean = _mean(values)
    spread = statistics.stdev(values) if mean is not None and len(values) > 1 else None
    found = {"mean": mean, "std": spread, "values": values}
    if mean is None or (their_mean := _mean(theirs)) is None:
        return found
    differences = _resampled_means(metric, runs) - _resampled_means(metric, baseline)
    defined = differences[np.isfinite(differences)]
    bounds = np.quantile(defined, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist() if len(defined) else None
    return found | {"difference": mean - their_mean, "interval": bounds}


def _values(metric: str, runs: Sequence[Scored]) -> Any:
    values = (run["scores"].get(metric) for run in runs)
    return [value if value is not None and math.isfinite(value) else None for value in values]


def _mean(values: list[Any]) -> float | None:
    return statistics.fmean(values) if values and None not in values else None


def _resampled_means(metric: str, runs: Sequence[Scored]) -> np.ndarray:
    """Returns the mean of each bootstrap resample. It draws the seeds too, alike for settings with as many runs."""
    samples = np.array([run["samples"][metric] for run in runs], np.float64)
    count, resamples = samples.shape
    seeds = (uniform(np.arange(samples.size), 1) * count).astype(np.int64).reshape(count, resamples)
    means: np.ndarray = samples[seeds, np.arange(resamples)].mean(0)
    return means


def _check_share_their_data(settings: Sequence[Setting], by_run: Mapping[str, Scored], split: str) -> None:
    """Refuses a sweep's trials that were scored on different versions of a file, of which each job keeps its copy."""
    first: dict[str, tuple[RunFolder, Any]] = {}
    for setting in settings:
        if setting.overrides is None:
            continue
        keys = {key: value for key, value in setting.overrides.items() if key.startswith(("data", "distill"))}
        for run in setting.runs:
            data = by_run[run.root.url].get("data")
            other, theirs = first.setdefault(json.dumps(keys, sort_keys=True), (run, data))
            if data != theirs:
                raise InputError(
                    f"{other.root} and {run.root} have different {split} data, so their scores cannot be compared. "
                    f"Name one file for all with --set data.{split}=FILE."
                )


def _check_are_known(metrics: Sequence[str], scores: Sequence[Mapping[str, Any]]) -> None:
    known = dict.fromkeys(name for each in scores for name in each)
    if unknown := [metric for metric in metrics if metric not in known]:
        raise InputError(f"--metric: the runs have no {quoted(unknown[0])}. {suggestion(unknown[0], known)}")
