"""The training half of podtrain's API. Names load on first use, so that importing this package imports no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from train_entry.commands.chat.conversation import Conversation, Reply
    from train_entry.config.experiment import Experiment
    from train_entry.config.loop import DataSection
    from train_entry.config.section import DataPath, KeyProblem, ModelPath, Section
    from train_entry.errors import InputError, PodtrainError, TrainingError
    from train_entry.loading import load_experiment
    from train_entry.tasks.base import Draw, Task
    from train_entry.tasks.specs import Splits
    from train_entry.tasks.step import Step
    from train_entry.tasks.streaming_task import StreamingTask
    from train_entry.training.callbacks import Callback, Result
    from train_entry.training.trainer import Trainer

__all__ = [
    "Callback",
    "Conversation",
    "DataPath",
    "DataSection",
    "Draw",
    "Experiment",
    "InputError",
    "KeyProblem",
    "ModelPath",
    "PodtrainError",
    "Reply",
    "Result",
    "Section",
    "Splits",
    "Step",
    "StreamingTask",
    "Task",
    "Trainer",
    "TrainingError",
    "load_experiment",
]

_MODULES = {
    "commands.chat.conversation": ["Conversation", "Reply"],
    "config.experiment": ["Experiment"],
    "loading": ["load_experiment"],
    "config.section": ["DataPath", "KeyProblem", "ModelPath", "Section"],
    "config.loop": ["DataSection"],
    "errors": ["InputError", "PodtrainError", "TrainingError"],
    "tasks.base": ["Draw", "Task"],
    "tasks.specs": ["Splits"],
    "tasks.step": ["Step"],
    "tasks.streaming_task": ["StreamingTask"],
    "training.callbacks": ["Callback", "Result"],
    "training.trainer": ["Trainer"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
