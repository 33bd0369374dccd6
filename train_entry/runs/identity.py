"""What makes a run the same run: its keys, and the content, never the paths, of its inputs."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from train_entry.config.document import dotted, flattened
from train_entry.config.experiment import Experiment
from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.errors import InputError, Refused, quoted
from train_entry.pod_contract import VERSION
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.storage import Location
from train_entry.storage.hub import hub_commit
from train_entry.storage.records import NewerFormat, digest, file_digest

SAMPLED_ABOVE = 4 << 30

_FREE = {"name", "output", "cluster", "storage", "logging", "checkpoint", "validation.examples", "train.device"}
_FREE |= {"data.workers", "data.cache", "data.test", "sweep"}
_FREE_IF_BUILT_IN = {"model.revision", "model.also_cache"}
_WITH_NOTICE = ("train.micro_batches", "train.gradient_checkpointing", "train.compile")
_LENGTH = ("train.epochs", "train.max_steps")
_TAKE_THE_REVISION = ("model.pretrained", "model.language_model")
_TWINS = {".bin": "idx", ".idx": "bin"}
_NOT_FOR_TORCH = (".h5", ".msgpack", ".onnx", ".ot", ".md")


def input_files(path: Location, key: str) -> list[Location]:
    """The files that an input key names. Raises `InputError` when there are none."""
    if isinstance(path, ModelPath):
        files = [file for file in path.files() if not file.name.endswith(_NOT_FOR_TORCH)]
        if not files:
            raise InputError(f"{key}: {path} is not a folder with a model in it.")
        return files
    files = path.glob()
    if files == [path] and path.kind() != "file":
        files = [file for file in (path.suffixed(".bin"), path.suffixed(".idx")) if file.exists()]
    # Either file of a pair of token files stands for both.
    twins = [Location(file.url[:-3] + other, file.endpoint) for file in files if (other := _TWINS.get(file.name[-4:]))]
    files = sorted({*files, *filter(Location.exists, twins)}, key=str)
    if not files:
        problem = "is a folder. Name a file, or a pattern such as folder/*.csv" if path.exists() else "does not exist"
        raise InputError(f"{key}: {path} {problem}.")
    return files


def content_digest(files: list[Location]) -> str:
    return digest("".join(map(_fingerprint, files)).encode())


def identify(experiment: Experiment, pinned: Mapping[str, str]) -> RunRecord:
    """A hub model keeps its `pinned` commit unless the experiment asks for a revision."""
    identity = {key: value for key, value in flattened(experiment.to_dict()) if not is_free(key, experiment)}
    revisions = {}
    for named in experiment.inputs():
        key, path = dotted(named.key), named.path
        if is_free(key, experiment):
            input_files(path, key)
        elif isinstance(path, ModelPath):
            if path.on_hub and key == "train.init_from":
                raise InputError(f"{key}: there is no run at {path}. For a hub model, use model.pretrained.")
            if path.on_hub and path.url not in revisions:
                asked = getattr(experiment.model, "revision", None) if key in _TAKE_THE_REVISION else None
                revisions[path.url] = (None if asked else pinned.get(path.url)) or hub_commit(path.url, asked, key)
            identity[key] = model_identity(path, revisions, key)
        else:
            identity[key] = {"content": content_digest(input_files(path, key))}
    chosen = dict(flattened(experiment.model_dump(mode="json", exclude_defaults=True)))
    defaulted = identity.keys() - chosen.keys()
    return RunRecord(identity=identity, revisions=revisions, first_version=VERSION, defaulted=defaulted)


def model_identity(path: ModelPath, revisions: Mapping[str, str], key: str) -> dict[str, str]:
    if path.on_hub:
        return {"commit": revisions[path.url]}
    run = RunFolder(path)
    return {"content": _run_digest(run, key) if run.exists() else content_digest(input_files(path, key))}


def changed_keys(old: RunRecord, new: RunRecord) -> list[str]:
    """Returns the keys that differ. One that did not exist when `old` was stored may have its default."""
    keys = old.identity.keys() | (new.identity.keys() - new.defaulted)
    return [key for key in sorted(keys) if old.identity.get(key) != new.identity.get(key)]


def check_same_run(output: Location, old: RunRecord, new: RunRecord) -> bool:
    """Refuses changes that would make a different run. Returns whether it was lengthened."""
    refused, notices, longer = [], [], False
    for key in changed_keys(old, new):
        before, after = old.identity.get(key), new.identity.get(key)
        change = _describe(key, before, after)
        if key in _LENGTH and before and after and after > before:
            longer = True
            notices.append(f"{change}. Warm-up steps stay, and later steps follow the new length")
        elif key in _WITH_NOTICE:
            notices.append(change)
        else:
            refused.append(change)
    if refused and _version_numbers(old.first_version) > _version_numbers(VERSION):
        raise NewerFormat(f"{output} was begun by podtrain {old.first_version}, and this is {VERSION}. Upgrade it.")
    if refused:
        raise Refused(
            f"{output} holds a different experiment: {'; '.join(refused)}. "
            "Choose another output, or start again with --overwrite."
        )
    for notice in notices:
        log.info("Notice: %s. The result may differ from that of a run with this setting from the start.", notice)
    return longer


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _describe(key: str, before: Any, after: Any) -> str:
    if isinstance(before, dict) and isinstance(after, dict):
        if "commit" in before and "commit" in after:
            return f"{key} was at commit {before['commit'][:12]} and is at {after['commit'][:12]}"
        return f"the content of {key} has changed"
    was, now = ("unset" if v is None else "set" if isinstance(v, dict) else quoted(v) for v in (before, after))
    return f"{key} was {was} and is {now}"


def is_free(key: str, experiment: Experiment) -> bool:
    """Whether a key may change without making a different run."""
    keys = _FREE if experiment.has_own_task else _FREE | _FREE_IF_BUILT_IN
    return any(key == free or key.startswith(f"{free}.") for free in keys)


def _run_digest(run: RunFolder, key: str) -> str:
    """Equal to the `content_digest` of the run's downloaded model, if no file of it is large enough to be sampled."""
    files = run.models.current().files
    if not files:
        raise InputError(f"{key}: the run {run.root} has no model yet.")
    names = [name for name in sorted(files) if "/" not in name and not name.endswith(_NOT_FOR_TORCH)]
    return digest("".join(files[name].sha256 for name in names).encode())


def _fingerprint(file: Location) -> str:
    """Of a very large file, only its size and 256 evenly spread MiB, so that every start need not read it all."""
    size = file.size()
    if size <= SAMPLED_ABOVE:
        return file_digest(file)
    hasher = hashlib.sha256(str(size).encode())
    for index in range(256):
        start = (size - (1 << 20)) * index // 255
        hasher.update(file.read(start, start + (1 << 20)))
    return hasher.hexdigest()
