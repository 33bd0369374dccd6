"""Handles --overwrite and --from-step, which `run` and `submit` apply before anything trains."""

from train_entry.config.experiment import Experiment
from train_entry.errors import InputError
from train_entry.runs.attempts import Owner
from train_entry.runs.folder import RunFolder


def check_restart_flags(overwrite: bool, from_step: int | None) -> None:
    if overwrite and from_step is not None:
        raise InputError("--overwrite starts again and --from-step goes back. Give only one of them.")


def apply_restart_flags(experiment: Experiment, owner: Owner, overwrite: bool, from_step: int | None) -> None:
    """Overwrites or rewinds the run. This removes results, so call it once every check has passed."""
    folder = RunFolder(experiment.output)
    if overwrite:
        folder.overwrite(owner)
    elif from_step is not None:
        folder.rewind(owner, from_step)
