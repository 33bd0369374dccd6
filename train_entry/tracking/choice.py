"""The trackers that an experiment asks for."""

import threading

from train_entry.config.experiment import Experiment
from train_entry.runs.folder import RunFolder
from train_entry.runs.history import MetricRow
from train_entry.tracking.tracker import Tracker
from train_entry.tracking.wandb import WeightsAndBiases


class Trackers:
    """Each tracker that `logging` turns on. They run only while this process leads."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._running: list[Tracker] = []
        self._unstarted_attempt: str | None = None
        self._after_step = 0

    def restart(self, attempt_id: str | None, after_step: int) -> None:
        """Ends the trackers without waiting. Those of an attempt that goes on after `after_step` follow.

        They start at its first row, so that a start which fails leaves the earlier curves as they are.
        """
        for tracker in self._running:
            threading.Thread(target=tracker.close, daemon=True).start()
        self._running, self._unstarted_attempt, self._after_step = [], attempt_id, after_step

    def add_row(self, row: MetricRow) -> None:
        if attempt_id := self._unstarted_attempt:
            self._unstarted_attempt = None
            self._start(attempt_id, self._after_step)
        if row["step"] > self._after_step or row["split"] != "train":
            for tracker in self._running:
                tracker.add_row(row)

    def send(self) -> None:
        for tracker in self._running:
            tracker.send()

    def close(self) -> None:
        while self._running:
            self._running.pop().close()

    def _start(self, attempt_id: str, after_step: int) -> None:
        experiment = self._experiment
        if experiment.logging.tensorboard:
            from train_entry.tracking.tensorboard import TensorBoard  # slow to import

            folder = RunFolder(experiment.output).tensorboard
            self._running.append(Tracker("TensorBoard", lambda: TensorBoard(folder, attempt_id, after_step)))
        if experiment.logging.wandb:
            self._running.append(Tracker("W&B", lambda: WeightsAndBiases(experiment)))
