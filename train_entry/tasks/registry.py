"""Finds a task's classes by its name, importing only what is asked for."""

from __future__ import annotations

import importlib
import inspect
from typing import TYPE_CHECKING, Any, TypeVar

from train_entry.errors import InputError, quoted, suggestion
from train_entry.importing import import_object

if TYPE_CHECKING:
    from train_entry.config.experiment import Experiment
    from train_entry.tasks.base import Task
    from train_entry.tasks.specs import TaskSpec

T = TypeVar("T")

# Each is a package whose `spec` module holds <Name>Spec, free of torch, and whose `task` module holds <Name>.
BUILT_IN = {
    "probe": "Probe",
    "classification": "Classification",
    "regression": "Regression",
    "tagging": "Tagging",
    "masked_lm": "MaskedLM",
    "causal_lm": "CausalLM",
    "seq2seq": "Seq2Seq",
    "text_to_pose": "TextToPose",
}


def spec_class(name: str) -> type[TaskSpec]:
    """Returns the class that checks a task's keys and reads its data. For a built-in task it imports no torch."""
    return _user_class(name) if ":" in name else _built_in_class(name, "spec", "Spec")


def task_class(name: str) -> type[Task]:
    """Returns the class that trains a task, from a built-in name or from `module:Class`."""
    return _user_class(name) if ":" in name else _built_in_class(name, "task", "")


def spec_of(experiment: Experiment) -> TaskSpec:
    """Returns a new spec of the experiment's task, bound to the experiment."""
    return _instantiate(spec_class(experiment.task)).bound_to(experiment)


def task_of(experiment: Experiment) -> Task:
    """Returns a new task, bound to the experiment."""
    return _instantiate(task_class(experiment.task)).bound_to(experiment)


def _instantiate(cls: type[T]) -> T:
    try:
        inspect.signature(cls).bind()
    except TypeError:
        raise InputError(
            f"{cls.__name__} takes arguments, so only your program can make one. Give it to Trainer as `task`."
        ) from None
    return cls()


def _built_in_class(name: str, module: str, suffix: str) -> Any:
    if name not in BUILT_IN:
        raise InputError(f"unknown task {quoted(name)}. {suggestion(name, BUILT_IN)} Your own is module:Class.")
    return getattr(importlib.import_module(f"train_entry.tasks.{name}.{module}"), BUILT_IN[name] + suffix)


def _user_class(name: str) -> type[Task]:
    from train_entry.tasks.base import Task  # here, so that `--help` lists the tasks without importing pydantic

    found = import_object(name)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"{name} is not a subclass of podtrain.Task.")
    return found
