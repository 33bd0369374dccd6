"""`download` copies a run's best model to a folder, as it is or with its adapter merged into the base."""

import json
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from train_entry.config.document import flattened
from train_entry.errors import InputError, PodtrainError, listed
from train_entry.runs.base_model import ADAPTER_FILES, BASE_RECORD, BaseRecord, copy_base_along
from train_entry.runs.folder import RunFolder
from train_entry.runs.inputs import canonical_url
from train_entry.runs.model_card import CARD
from train_entry.storage import Location
from train_entry.storage.scratch import scratch_folder

_PLAIN_FILES = ("config.json", "model.safetensors")
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def download_model(
    run: RunFolder, target: Location, merge: bool = False, overrides: Mapping[str, Any] | None = None
) -> None:
    """Copies the best model to `target`, where it replaces only an earlier download that the run does not need."""
    present, names = target.names(), list(run.models.current().files)
    is_adapter = BASE_RECORD in names
    guarded = dict.fromkeys([*names, *_PLAIN_FILES] if is_adapter or "config.json" in names else names)
    if CARD not in present and (clashes := [name for name in guarded if name in present]):
        raise InputError(f"{target} already holds {listed(clashes)}. Choose another folder.")
    if CARD in present:
        _check_is_only_a_download(run, Location(canonical_url(target), target.endpoint))
    if is_adapter and merge:
        _download_merged(run, target, overrides or {})
    else:
        run.models.fetch(target)
    # An adapter's files beside a plain model's would have each loaded as a part of the other.
    if CARD in present:
        _remove(target, _PLAIN_FILES if is_adapter and not merge else ADAPTER_FILES)
        current = _PLAIN_FILES if is_adapter and merge else names
        _remove(target, [name for name in present if _WEIGHTS.fullmatch(name) and name not in current])
    copy_base_along(run.root, target)


def _download_merged(run: RunFolder, target: Location, overrides: Mapping[str, Any]) -> None:
    """Nothing in `target` is replaced until the whole model is written."""
    try:
        if target.is_local:
            target.path.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.path if target.is_local else None) as staging:
            _merge_into(staging, run, overrides)
            for name in sorted(Location(str(staging)).walk(), key=lambda name: name in _PLAIN_FILES):
                if target.is_local:
                    (target / name).parent.path.mkdir(exist_ok=True)
                    (staging / name).replace((target / name).path)
                else:
                    (target / name).copy_from(Location(str(staging / name)))
    except OSError as error:
        raise InputError(f"Cannot write the model to {target}: {error.strerror or error}.") from error


def _merge_into(folder: Path, run: RunFolder, overrides: Mapping[str, Any]) -> None:
    request = {"run": run.root.url, "endpoint": run.root.endpoint, "folder": str(folder), "overrides": dict(overrides)}
    command = [sys.executable, "-P", "-m", "train_entry.commands.merge", json.dumps(request)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode < 0:
        raise PodtrainError("The merge was killed. It needs about 4 bytes of memory for each of the model's weights.")
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
        raise (InputError if done.returncode == InputError.exit_code else PodtrainError)(last_line)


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
