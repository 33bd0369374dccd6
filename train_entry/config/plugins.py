"""A user's own optimizer, schedule or criterion, whose keys are the arguments of its constructor."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from train_entry.config.experiment import Experiment
from train_entry.config.optimization import Optimizer, Schedule
from train_entry.config.section import KeyProblem
from train_entry.errors import InputError, quoted, suggestion
from train_entry.importing import import_object


def check_own_classes(experiment: Experiment) -> None:
    for keys in (experiment.optimizer, experiment.schedule):
        if ":" in keys.type:
            section_arguments(keys)
    if not experiment.has_own_task and hasattr(experiment.model, "criterion_params"):
        model = dict(experiment.model)
        if ":" in (model["criterion"] or ""):
            checked_arguments(
                model["criterion"], model["criterion_params"], "model.criterion", "model.criterion_params"
            )
        elif model["criterion_params"]:
            raise KeyProblem("model.criterion_params", "these are for a criterion of your own, named as module:Class.")


def section_arguments(keys: Optimizer | Schedule) -> dict[str, Any]:
    section, supplied = (
        ("optimizer", ("params", "lr", "weight_decay")) if isinstance(keys, Optimizer) else ("schedule", ())
    )
    return checked_arguments(keys.type, keys.model_extra or {}, f"{section}.type", section, supplied)


def checked_arguments(
    path: str, given: Mapping[str, Any], key: str, prefix: str, supplied: Collection[str] = ()
) -> dict[str, Any]:
    """`given`, in the types that the class annotates. `key` names the class, and `prefix` the section of its keys."""
    try:
        named = import_object(path)
    except InputError as error:
        raise KeyProblem(key, str(error)) from None
    if not callable(named):
        raise KeyProblem(key, f"{path} is not a class.")
    try:
        signature = inspect.signature(named, eval_str=True)
    except NameError:
        signature = inspect.signature(named)
    except ValueError:  # written in C
        return dict(given)

    kinds = [parameter.kind for parameter in signature.parameters.values()]
    own = {n: p for n, p in signature.parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    if "params" in supplied:  # an optimizer's first argument, whatever it is called
        own = dict(list(own.items())[1:])
    for name, parameter in own.items():
        if parameter.default is parameter.empty and name not in given and name not in supplied:
            raise KeyProblem(f"{prefix}.{name}", f"{path} requires this key. Add it.")
    arguments = dict(given)
    for name, value in given.items():
        if name in own:
            arguments[name] = _typed(own[name].annotation, value, f"{prefix}.{name}")
        elif inspect.Parameter.VAR_KEYWORD not in kinds:
            raise KeyProblem(f"{prefix}.{name}", f"unknown key. {suggestion(name, own)}")
    return arguments


def _typed(annotation: Any, value: Any, key: str) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    try:
        return TypeAdapter(annotation, config={"arbitrary_types_allowed": True}).validate_python(value)
    except ValidationError as error:
        raise KeyProblem(key, f"{error.errors()[0]['msg'].removeprefix('Input ')}, found {quoted(value)}.") from None
    except PydanticUserError:  # a type that pydantic cannot check
        return value
