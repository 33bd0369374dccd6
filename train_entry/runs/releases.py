"""Turns the way in which an earlier release read a run's data into an explicit setting."""

import re

from train_entry.config.experiment import Experiment
from train_entry.config.loop import FileData
from train_entry.runs.folder import RunFolder

_FIRST_STRICT_RELEASE = "0.3.0"


def version_numbers(version: str) -> list[int]:
    """Returns a release's version in a form that sorts."""
    return [int(number) for number in re.findall(r"\d+", version)]


def was_lenient(first_version: str) -> bool:
    """Returns whether that release read doubtful data with a warning, as `data.lenient` does now."""
    return version_numbers(first_version) < version_numbers(_FIRST_STRICT_RELEASE)


def with_stored_reading(experiment: Experiment, first_version: str | None = None) -> Experiment:
    """Returns the experiment with `data.lenient` set if its run began that way, so that it keeps its examples.

    `first_version` is the release that began the run. By default it is that of the run in the output, if that has
    results; so do not leave it out for a start that replaces the run.
    """
    if not isinstance(experiment.data, FileData):
        return experiment
    if first_version is None:
        folder = RunFolder(experiment.output)
        record = folder.record() if folder.exists() and folder.has_results() else None
        first_version = record.first_version if record else None
    if first_version is None or not was_lenient(first_version):
        return experiment
    return experiment.model_copy(update={"data": experiment.data.model_copy(update={"lenient": True})})
