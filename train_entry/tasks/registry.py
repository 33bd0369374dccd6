"""Finds a task's classes by its name, importing only what is asked for."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from train_entry.errors import InputError, quoted, suggestion

if TYPE_CHECKING:
    from train_entry.tasks.base import Task, TaskSpec

# Each is a package whose `spec` module holds <Name>Spec, free of torch, and whose `task` module holds <Name>.
BUILT_IN = {
    "probe": "Probe",
    "classification": "Classification",
    "tagging": "Tagging",
    "masked_lm": "MaskedLM",
    "text_to_pose": "TextToPose",
}


def spec_class(name: str) -> type[TaskSpec]:
    return _built_in(name, "spec", "Spec")


def task_class(name: str) -> type[Task]:
    return _built_in(name, "task", "")


def _built_in(name: str, module: str, suffix: str) -> type:
    if name not in BUILT_IN:
        raise InputError(f"unknown task {quoted(name)}. {suggestion(name, BUILT_IN)}")
    found: type = getattr(importlib.import_module(f"train_entry.tasks.{name}.{module}"), BUILT_IN[name] + suffix)
    return found
