"""Turns an experiment's job into one whose pods predict."""

from typing import Any

from launcher.manifests.names import CONTAINER
from launcher.manifests.overlay import merge_overlay
from launcher.manifests.pod import variable
from train_entry.config.experiment import Experiment
from train_entry.pod_contract import PREDICTION_VARIABLE

_COMMAND = ["python", "-m", "train_entry.commands.prediction.pod", "{}"]


def as_prediction_job(experiment: Experiment, work: str) -> Experiment:
    """Returns the experiment with an overlay that makes its pods do the `work`, which is JSON."""
    container = {"name": CONTAINER, "command": _COMMAND, "env": [variable(PREDICTION_VARIABLE, work)]}
    pod = merge_overlay(experiment.cluster_config.pod, {"spec": {"containers": [container]}}, keep_nulls=True)
    return experiment.model_copy(update={"cluster": experiment.cluster_config.model_copy(update={"pod": pod})})


def is_prediction_job(values: dict[str, Any]) -> bool:
    """Returns whether the experiment that a job carries came from `as_prediction_job`."""
    containers = values.get("cluster", {}).get("pod", {}).get("spec", {}).get("containers", [])
    return any(container.get("command") == _COMMAND for container in containers)
