"""Finds a task's classes by its name, importing only what is asked for."""

from __future__ import annotations

import importlib
import inspect
from typing import TYPE_CHECKING, Any, TypeVar

from train_entry.errors import InputError, quoted, suggestion
from train_entry.importing import import_object
from train_entry.tasks.base import Task, TaskSpec

if TYPE_CHECKING:
    from train_entry.config.experiment import Experiment

T = TypeVar("T")

# Each is a package whose `spec` module holds <Name>Spec, free of torch, and whose `task` module holds <Name>.
BUILT_IN = {
    "probe": "Probe",
    "classification": "Classification",
    "tagging": "Tagging",
    "masked_lm": "MaskedLM",
    "text_to_pose": "TextToPose",
}


def spec_class(name: str) -> type[TaskSpec]:
    return _own(name) if ":" in name else _built_in(name, "spec", "Spec")


def task_class(name: str) -> type[Task]:
    return _own(name) if ":" in name else _built_in(name, "task", "")


def spec_of(experiment: Experiment) -> TaskSpec:
    return _made(spec_class(experiment.task)).bound_to(experiment)


def task_of(experiment: Experiment) -> Task:
    return _made(task_class(experiment.task)).bound_to(experiment)


def _made(kind: type[T]) -> T:
    try:
        inspect.signature(kind).bind()
    except TypeError:
        raise InputError(
            f"{kind.__name__} takes arguments, so only your program can make one. Give it to Trainer as `task`."
        ) from None
    return kind()


def _built_in(name: str, module: str, suffix: str) -> Any:
    if name not in BUILT_IN:
        raise InputError(f"unknown task {quoted(name)}. {suggestion(name, BUILT_IN)} Your own is module:Class.")
    return getattr(importlib.import_module(f"train_entry.tasks.{name}.{module}"), BUILT_IN[name] + suffix)


def _own(name: str) -> type[Task]:
    found = import_object(name)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"{name} is not a subclass of train_entry.Task.")
    return found
