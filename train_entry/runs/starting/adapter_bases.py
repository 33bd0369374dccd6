"""Finds the base of an adapter that another program saved, so that a run can pin it and `submit` can upload it."""

import json
from collections.abc import Mapping
from typing import Any

from train_entry.config.experiment import Experiment
from train_entry.config.section import ModelPath
from train_entry.errors import InputError
from train_entry.storage import Location
from train_entry.storage.hub import hub_commit, hub_folder
from train_entry.storage.model_files import ADAPTER_CONFIG, BASE_RECORD, holds_adapter

INIT_FROM = "train.init_from"


def check_origin(path: ModelPath, revisions: Mapping[str, str]) -> None:
    """Refuses a `train.init_from` that is no folder, unless it is an adapter on the hub."""
    if not path.on_hub:
        return
    may_be_adapter = "/" in path.url and not path.url.startswith("runs/")
    if not (may_be_adapter and (_folder_of(path, revisions, INIT_FROM) / ADAPTER_CONFIG).exists()):
        raise InputError(f"{INIT_FROM}: there is no run at {path}. For a whole model on the hub, use model.pretrained.")


def named_base(config: Mapping[str, Any], adapter: Location, key: str) -> tuple[ModelPath, str | None]:
    """Returns the base that peft's config names, which is a local folder or a model on the hub, and its revision."""
    name = config.get("base_model_name_or_path")
    path = ModelPath(name).resolved(None, None) if name and isinstance(name, str) and "://" not in name else None
    if path is None or not (path.on_hub or path.exists()):
        where = "model.pretrained" if key == INIT_FROM else f"base_model_name_or_path, in its {ADAPTER_CONFIG}"
        problem = f"was trained on {name}, which is not here" if name else "does not name its base"
        raise InputError(f"{key}: the adapter {adapter} {problem}. Name the base in {where}.")
    return path, config.get("revision")


def with_named_base(experiment: Experiment, revisions: Mapping[str, str]) -> Experiment:
    """Returns the experiment with the base of a foreign `train.init_from` in `model.pretrained`, if that is unset."""
    origin = experiment.train.init_from
    if not origin or getattr(experiment.model, "pretrained", "") is not None:
        return experiment
    base = foreign_base(origin, revisions, INIT_FROM)
    model = experiment.model.model_copy(update={"pretrained": base[0]} if base else {})
    return experiment.model_copy(update={"model": model})


def base_commits(experiment: Experiment, revisions: Mapping[str, str]) -> dict[str, str]:
    """Returns the commits of the hub models that the experiment's foreign adapters name. `revisions` keep theirs."""
    origin = None if getattr(experiment.model, "pretrained", None) else experiment.train.init_from
    adapters = {INIT_FROM: origin, "distill.teacher": experiment.distill and experiment.distill.teacher}
    bases = {key: foreign_base(path, revisions, key) for key, path in adapters.items() if path}
    return {
        base[0].url: hub_commit(base[0].url, revisions.get(base[0].url) or base[1], key)
        for key, base in bases.items()
        if base and base[0].on_hub
    }


def foreign_base(path: ModelPath, revisions: Mapping[str, str], key: str) -> tuple[ModelPath, str | None] | None:
    """Returns what `named_base` does, or None if the path is not that of an adapter which another program saved."""
    if key == INIT_FROM:
        check_origin(path, revisions)
    folder = _folder_of(path, revisions, key)
    if not (folder / ADAPTER_CONFIG).exists():
        return None
    names = [file.name for file in folder.files()]
    if BASE_RECORD in names or not holds_adapter(names):
        return None
    try:
        config = dict(json.loads((folder / ADAPTER_CONFIG).read()))
    except (ValueError, TypeError):
        return None  # which loading reports
    return named_base(config, path, key)


def _folder_of(path: ModelPath, revisions: Mapping[str, str], key: str) -> Location:
    if not path.on_hub:
        return Location(path.url, path.endpoint)
    return Location(str(hub_folder(path.url, hub_commit(path.url, revisions.get(path.url), key), key, False, "")))
