"""Prepares a run in a scratch folder and trains nothing, to find the mistakes that only the model can show."""

import logging
from typing import Any

from train_entry.commands.requests import serve_request
from train_entry.config.experiment import cache_of
from train_entry.console import log
from train_entry.loading import load_experiment
from train_entry.storage.scratch import scratch_folder
from train_entry.training.load import rehearse
from train_entry.training.trainer import Trainer


def _serve(values: dict[str, Any]) -> None:
    log.setLevel(logging.ERROR)
    experiment = load_experiment(values)
    with scratch_folder() as scratch:
        # The real cache, so that the run does not embed its texts a second time.
        overrides = {"output": scratch, "logging": None, "data.cache": cache_of(experiment)}
        rehearsed = load_experiment(values, overrides)
        if experiment.train.shard == "none":
            Trainer(rehearsed).close()
        else:
            rehearse(rehearsed)  # the model may be too large for one process


if __name__ == "__main__":
    serve_request(_serve)
