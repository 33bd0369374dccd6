"""Logs metrics to Weights & Biases."""

from collections.abc import Sequence

from train_entry.config.experiment import Experiment
from train_entry.errors import missing_extra
from train_entry.runs.folder import RunFolder
from train_entry.storage.records import digest
from train_entry.tracking.tracker import Point


class WeightsAndBiases:
    """The tracker back end that logs all attempts of a run to one W&B run."""

    def __init__(self, experiment: Experiment) -> None:
        try:
            import wandb
        except ImportError:
            raise missing_extra("logging.wandb", "wandb") from None

        config, record = experiment.logging.wandb, RunFolder(experiment.output).record()
        assert config
        self._run = wandb.init(
            project=config.project,
            entity=config.entity,
            name=config.name or experiment.name,
            group=config.group,
            tags=config.tags,
            id=(record and record.id) or digest(experiment.output.url.encode())[:16],
            resume="allow",
            # The cluster's section may hold anything that a pod is given, and says nothing of the model.
            config={key: value for key, value in experiment.to_dict().items() if key != "cluster"},
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, disable_git=True, save_code=False),
        )
        # W&B drops rows whose own step goes back, as it does after a crash. So ours is an axis of its own.
        self._run.define_metric("*", step_metric="step")

    def log(self, points: Sequence[Point]) -> None:
        for point in points:
            self._run.log({"step": point.step, **point.values})

    def close(self) -> None:
        self._run.finish()
