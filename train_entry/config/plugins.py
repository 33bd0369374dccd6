"""Checks the keys of a user's own optimizer, schedule or criterion against the arguments of its constructor."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from train_entry.config.experiment import Experiment
from train_entry.config.optimization import Optimizer, Schedule
from train_entry.config.other_tools.advice import advice_for
from train_entry.config.section import KeyProblem
from train_entry.errors import InputError, quoted, suggestion
from train_entry.importing import import_object


def check_own_classes(experiment: Experiment) -> None:
    """Imports the user's optimizer, schedule and criterion, and raises `KeyProblem` for a wrong key."""
    for config in (experiment.optimizer, experiment.schedule):
        if ":" in config.type:
            section_arguments(config)
    if not experiment.has_own_task and hasattr(experiment.model, "criterion_params"):
        model = dict(experiment.model)
        if ":" in (model["criterion"] or ""):
            checked_arguments(
                model["criterion"], model["criterion_params"], "model.criterion", "model.criterion_params"
            )
        elif model["criterion_params"]:
            raise KeyProblem("model.criterion_params", "these are for a criterion of your own, named as module:Class.")


def section_arguments(config: Optimizer | Schedule) -> dict[str, Any]:
    """Returns the checked keyword arguments for the constructor of a user's optimizer or schedule."""
    given = config.model_extra or {}
    if isinstance(config, Optimizer):
        return checked_arguments(config.type, given, "optimizer.type", "optimizer", ("params", "lr", "weight_decay"))
    return checked_arguments(config.type, given, "schedule.type", "schedule")


def checked_arguments(
    path: str, given: Mapping[str, Any], key: str, prefix: str, supplied: Collection[str] = ()
) -> dict[str, Any]:
    """Returns `given`, converted to the types that the constructor of the class at `path` annotates.

    Errors blame `key` for the class, and `<prefix>.<name>` for an argument. `supplied` names the arguments that
    podtrain passes itself.
    """
    try:
        plugin = import_object(path)
    except InputError as error:
        raise KeyProblem(key, str(error)) from None
    if not callable(plugin):
        raise KeyProblem(key, f"{path} is not a class.")
    try:
        signature = inspect.signature(plugin, eval_str=True)
    except NameError:
        signature = inspect.signature(plugin)
    except ValueError:  # written in C
        return dict(given)

    kinds = [parameter.kind for parameter in signature.parameters.values()]
    variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    declared = {name: parameter for name, parameter in signature.parameters.items() if parameter.kind not in variadic}
    if "params" in supplied:  # an optimizer's first argument, whatever it is called
        declared = dict(list(declared.items())[1:])
    for name, parameter in declared.items():
        if parameter.default is parameter.empty and name not in given and name not in supplied:
            raise KeyProblem(f"{prefix}.{name}", f"{path} requires this key. Add it.")
    arguments = dict(given)
    for name, value in given.items():
        if name in declared:
            arguments[name] = _converted(declared[name].annotation, value, f"{prefix}.{name}")
        elif inspect.Parameter.VAR_KEYWORD not in kinds:
            advice = advice_for((prefix, name)) or suggestion(name, declared)
            raise KeyProblem(f"{prefix}.{name}", f"unknown key. {advice}")
    return arguments


def _converted(annotation: Any, value: Any, key: str) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    try:
        return TypeAdapter(annotation, config={"arbitrary_types_allowed": True}).validate_python(value)
    except ValidationError as error:
        raise KeyProblem(key, f"{error.errors()[0]['msg'].removeprefix('Input ')}, found {quoted(value)}.") from None
    except PydanticUserError:  # a type that pydantic cannot check
        return value
