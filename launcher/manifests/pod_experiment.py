"""Gives the experiment the form in which its pods get it."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from train_entry.config.experiment import Experiment, Unchecked
from train_entry.config.section import AddedIn
from train_entry.tasks.registry import spec_class


def values_for_pods(experiment: Experiment) -> dict[str, Any]:
    """Returns the experiment's values, less the keys that came after the first release and are at their defaults.

    An image of an earlier release refuses a key that it does not know. This way it can still run, and resume, every
    experiment that uses nothing new.
    """
    values = experiment.to_dict()
    # For a task that was not imported, `to_dict` gives only the keys that the user wrote.
    if not isinstance(experiment.model, Unchecked):
        _drop_new_defaults(experiment, values, spec_class(experiment.task).defaults)
    return values


def _drop_new_defaults(section: BaseModel, values: dict[str, Any], task_defaults: Mapping[str, Any]) -> None:
    for name, field in type(section).model_fields.items():
        key, value = field.alias or name, getattr(section, name)
        is_new = any(isinstance(note, AddedIn) for note in field.metadata)
        if is_new and value == task_defaults.get(key, field.get_default(call_default_factory=True)):
            values.pop(key, None)
        elif isinstance(value, BaseModel) and key in values:
            inner_defaults = task_defaults.get(key)
            _drop_new_defaults(value, values[key], inner_defaults if isinstance(inner_defaults, Mapping) else {})
