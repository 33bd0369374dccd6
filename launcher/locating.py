"""From a RUN argument to its run folder."""

from collections.abc import Mapping
from typing import Any

from train_entry.config.loading import read_document
from train_entry.errors import InputError
from train_entry.runs.folder import RunFolder
from train_entry.runs.model_card import CARD
from train_entry.storage import Location


def locate(run: str, overrides: Mapping[str, Any]) -> Location:
    """An output folder or URL as it is, or the output of an experiment file. No code that a file names is imported."""
    endpoint = overrides.get("storage.endpoint_url")
    location = Location.parse(run, endpoint)
    if location.kind() != "file":
        return location
    document, base = read_document(run, overrides)
    storage = document.values.get("storage")
    endpoint = storage.get("endpoint_url") if isinstance(storage, dict) else None
    if "output" in document.values:
        return Location.parse(str(document.values["output"]), endpoint, None if "output" in overrides else base)
    if "name" not in document.values:
        raise document.error(("name",), "this key is required. Add it.")
    return Location.parse(f"runs/{document.values['name']}", endpoint)


def find_run(run: str, overrides: Mapping[str, Any]) -> RunFolder:
    folder = RunFolder(locate(run, overrides))
    if not folder.exists():
        raise InputError(f"There is no run at {folder.root}. RUN is an output folder or URL, or an experiment file.")
    return folder


def find_model(run: str, overrides: Mapping[str, Any]) -> Location:
    """A run, or a model folder from one."""
    location = locate(run, overrides)
    return location if location.kind() == "directory" and (location / CARD).exists() else find_run(run, overrides).root
