"""podtrain's training side. Names load on first use, so that importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from train_entry.config.experiment import Experiment
    from train_entry.config.loading import load_experiment
    from train_entry.errors import InputError, PodtrainError, TrainingError
    from train_entry.training.trainer import Result, Trainer

__all__ = ["Experiment", "InputError", "PodtrainError", "Result", "Trainer", "TrainingError", "load_experiment"]

_MODULES = {
    "config.experiment": ["Experiment"],
    "config.loading": ["load_experiment"],
    "errors": ["InputError", "PodtrainError", "TrainingError"],
    "training.trainer": ["Result", "Trainer"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
