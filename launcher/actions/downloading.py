"""`download` copies a run's model to a folder, as it is or with its adapter merged into the base."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from train_entry.commands.models import Step, export_model
from train_entry.config.document import flattened
from train_entry.errors import InputError, listed
from train_entry.runs.base_model import ADAPTER_FILES, BASE_RECORD, BaseRecord, copy_base_along
from train_entry.runs.folder import RunFolder
from train_entry.runs.inputs import canonical_url
from train_entry.runs.model_card import CARD
from train_entry.storage import Location
from train_entry.storage.scratch import scratch_folder

_PLAIN_FILES = ("config.json", "model.safetensors")
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def download_model(
    run: RunFolder,
    target: Location,
    merge: bool = False,
    overrides: Mapping[str, Any] | None = None,
    step: Step | None = None,
) -> None:
    """Copies the best model, or that of `step`. It replaces only an earlier download that the run does not need."""
    present, names = target.names(), list(run.models.current().files)
    _check_can_replace(run, target, present, names)
    if step is None and not (merge and BASE_RECORD in names):
        run.models.fetch(target)
    else:
        names = _download_exported(run, target, dict(overrides or {}), step, merge)
    # An adapter's files beside a plain model's would have each loaded as a part of the other.
    if CARD in present:
        _remove(target, _PLAIN_FILES if BASE_RECORD in names else ADAPTER_FILES)
        _remove(target, [name for name in present if _WEIGHTS.fullmatch(name) and name not in names])
    copy_base_along(run.root, target)


def _check_can_replace(run: RunFolder, target: Location, present: list[str], names: list[str]) -> None:
    guarded = dict.fromkeys([*names, *_PLAIN_FILES] if BASE_RECORD in names or "config.json" in names else names)
    if CARD not in present and (clashes := [name for name in guarded if name in present]):
        raise InputError(f"{target} already holds {listed(clashes)}. Choose another folder.")
    if CARD in present:
        _check_is_only_a_download(run, Location(canonical_url(target), target.endpoint))


def _download_exported(
    run: RunFolder, target: Location, overrides: dict[str, Any], step: Step | None, merge: bool
) -> list[str]:
    """Returns the model's files. Nothing in `target` is replaced until all are written."""
    try:
        if target.is_local:
            target.path.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.path if target.is_local else None) as staging:
            export_model(run, staging, overrides, step, merge)
            names = sorted(Location(str(staging)).walk(), key=lambda name: name in _PLAIN_FILES)
            _check_can_replace(run, target, target.names(), names)
            for name in names:
                if target.is_local:
                    (target / name).parent.path.mkdir(exist_ok=True)
                    (staging / name).replace((target / name).path)
                else:
                    (target / name).copy_from(Location(str(staging / name)))
            return names
    except OSError as error:
        raise InputError(f"Cannot write the model to {target}: {error.strerror or error}.") from error


def _remove(folder: Location, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).remove()


def _check_is_only_a_download(run: RunFolder, target: Location) -> None:
    if target.name == "model" and RunFolder(target.parent).exists():
        raise InputError(f"{target} is the model of the run in {target.parent}. Choose another folder.")
    inputs = list(flattened(run.experiment_values()))
    if base := BaseRecord.read(run.models.copy / BASE_RECORD):
        inputs.append(("base model", base.name))
        if base.content:
            inputs.append(("copy of its base model", base.copy_in(run.root).url))
    for key, value in inputs:
        if isinstance(value, str) and "/" in value and canonical_url(Location(value)) == target.url:
            raise InputError(f"{target} is this run's {key}, which it would replace. Choose another folder.")
