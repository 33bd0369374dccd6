"""Runs any experiment as a Ray Tune `Trainable`."""

import contextlib
import os
import shutil
from typing import Any

from train_entry.config.document import flattened
from train_entry.config.experiment import cache_of
from train_entry.errors import missing_extra
from train_entry.loading import load_experiment
from train_entry.runs.folder import RunFolder
from train_entry.storage import Location, retry_policy
from train_entry.storage.scratch import scratch_folder
from train_entry.training.trainer import Trainer

try:
    from ray import tune
except ImportError:
    raise missing_extra("Ray Tune", "ray") from None

__all__ = ["ExperimentTrainable"]


class ExperimentTrainable(tune.Trainable):
    """The Ray Tune trainable that trains one podtrain experiment.

    `config["experiment"]` is an experiment file or dict, and every other key of `config` is a dotted override. An
    iteration trains to the next validation. A checkpoint is a run folder, which any podtrain verb can read.
    """

    def setup(self, config: dict[str, Any]) -> None:
        overrides = dict(flattened({key: value for key, value in config.items() if key != "experiment"}))
        # Ray has moved this process to the trial's own folder, and relative paths mean the user's.
        with contextlib.chdir(os.environ.get("TUNE_ORIG_WORKING_DIR", ".")), retry_policy.unattended():
            experiment = load_experiment(config["experiment"], overrides)
            self._resources = contextlib.ExitStack()
            self._scratch = self._resources.enter_context(scratch_folder())
            shared = {"data.cache": cache_of(experiment), "checkpoint.keep": 1}
            self._experiment = load_experiment(
                config["experiment"], overrides | shared | {"output": self._scratch / "run"}
            )
        self._trainer: Trainer | None = None

    def step(self) -> dict[str, Any]:
        self._trainer = trainer = self._trainer or Trainer(self._experiment)
        result = trainer.step()
        progress = {"step": result.step, "epoch": result.epoch, "done": trainer.finished}
        return {**result.metrics, "train_loss": result.train_loss, "val_loss": result.val_loss, **progress}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        if self._trainer:
            self._trainer.checkpoint()
        if (self._scratch / "run").exists():
            shutil.copytree(
                self._scratch / "run", checkpoint_dir, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.tmp")
            )
            copy = RunFolder(Location.parse(checkpoint_dir))
            if (status := copy.status()) and status.state == "running":
                copy.mark(status.replace(state="stopped"))  # the claim is this process's, and does not go with the copy

    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        self._close_trainer()
        shutil.rmtree(self._scratch / "run", ignore_errors=True)
        shutil.copytree(checkpoint_dir, self._scratch / "run")

    def cleanup(self) -> None:
        with self._resources:
            self._close_trainer()

    def _close_trainer(self) -> None:
        if self._trainer:
            self._trainer.close()
        self._trainer = None
