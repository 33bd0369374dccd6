"""Starts the trackers that an experiment asks for."""

from train_entry.config.experiment import Experiment
from train_entry.runs.folder import RunFolder
from train_entry.tracking.tracker import Tracker
from train_entry.tracking.wandb import WeightsAndBiases


def start_trackers(experiment: Experiment, attempt_id: str, after_step: int) -> list[Tracker]:
    """Returns a running tracker for each that `logging` turns on. The attempt resumes after `after_step`."""
    trackers = []
    if experiment.logging.tensorboard:
        from train_entry.tracking.tensorboard import TensorBoard  # slow to import

        folder = RunFolder(experiment.output).tensorboard
        trackers.append(Tracker("TensorBoard", lambda: TensorBoard(folder, attempt_id, after_step)))
    if experiment.logging.wandb:
        trackers.append(Tracker("W&B", lambda: WeightsAndBiases(experiment)))
    return trackers
