"""Checks and imports the scorers of an experiment. Those of a stored one are imported only to score its model."""

from collections.abc import Collection, Mapping
from typing import Any

from train_entry.config.experiment import Experiment
from train_entry.config.loop import Validation
from train_entry.config.section import KeyProblem, PathKey
from train_entry.console import log
from train_entry.errors import InputError, quoted
from train_entry.scorers.calling import RewardFunction
from train_entry.storage.code_archive import make_own_code_importable

# The other fields of the history's rows, and the counts that a validation gives beside its metrics.
_RESERVED = ("step", "split", "epoch", "lr", "gradient_norm", "examples", "tokens", "processes", "seconds")
_RESERVED_COUNTS = ("target_rows", "generation_rows")


def check_scorer_names(validation: Validation, metrics: Collection[str]) -> None:
    """Raises `KeyProblem` for a scorer that is named like one of the task's `metrics`, or like a logged value."""
    for name in validation.scorers or ():
        if name in (*metrics, *_RESERVED, *_RESERVED_COUNTS):
            raise KeyProblem(f"validation.scorers.{name}", f"{quoted(name)} is a built-in name. Choose another.")


def import_scorer(experiment: Experiment, name: str) -> RewardFunction:
    """Returns the function of one of `validation.scorers`. Raises `InputError` if it cannot be imported."""
    validation = experiment.validation
    assert validation.scorers
    make_own_code_importable(experiment.cluster_config.code, validation.scorers_folder)
    return RewardFunction(validation.scorers[name], f"validation.scorers.{name}")


def check_scorers_import(experiment: Experiment) -> None:
    """Raises `KeyProblem` for a scorer that cannot be imported, or is no function."""
    for name in experiment.validation.scorers or ():
        try:
            import_scorer(experiment, name)
        except InputError as error:
            key = f"validation.scorers.{name}"
            raise KeyProblem(key, str(error).removeprefix(f"{key}: ")) from None


def without_scorers(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored experiment's values without its scorers, so that loading them imports none."""
    validation = values.get("validation")
    if not (isinstance(validation, dict) and isinstance(scorers := validation.get("scorers"), dict)):
        return values
    is_scorer = str(validation.get("metric")).removeprefix("train_").partition("/")[0] in scorers
    dropped = ("scorers", "scorers_folder", *(("metric", "mode") if is_scorer else ()))
    return values | {"validation": {key: value for key, value in validation.items() if key not in dropped}}


def with_stored_scorers(
    experiment: Experiment, values: dict[str, Any], overrides: Mapping[str, Any], is_run: bool
) -> Experiment:
    """Gives an experiment back the scorers of its stored `values` that can be imported here, and are not overridden.

    Those of a downloaded model stay out, since its card may come from anyone.
    """
    stored = values.get("validation") or {}
    if not stored.get("scorers") or {"validation", "validation.scorers"} & overrides.keys():
        return experiment
    folder = overrides.get("validation.scorers_folder") or stored.get("scorers_folder")
    for name, path in stored["scorers"].items():
        if (key := f"validation.scorers.{name}") in overrides:
            continue
        if not is_run:
            log.info("A downloaded model's scorers are not run. If you trust it, add --set %r.", f"{key}={path}")
            continue
        scorers = (experiment.validation.scorers or {}) | {name: path}
        changes = {"scorers": scorers, "scorers_folder": folder and PathKey(folder).resolved(None, None)}
        widened = experiment.model_copy(update={"validation": experiment.validation.model_copy(update=changes)})
        try:
            import_scorer(widened, name)
            experiment = widened
        except InputError as error:
            log.warning("The scores lack %s. Name its folder with --set validation.scorers_folder=DIR. %s", name, error)
    return experiment
