"""Tells whether a start is the same run as before, by its keys and by the content (never the paths) of its inputs."""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from train_entry.config.document import dotted, flattened
from train_entry.config.experiment import Experiment
from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.errors import InputError, Refused, quoted
from train_entry.pod_contract import FIRST_RELEASE, VERSION
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.pinning import data_commits, with_pinned_data
from train_entry.storage import Location
from train_entry.storage.cache import remembered_digest
from train_entry.storage.data_sets.address import is_hub_data
from train_entry.storage.data_sets.repository import HubRepository
from train_entry.storage.data_sets.splits import DataSplit, fetched, find_split
from train_entry.storage.hub import hub_commit
from train_entry.storage.records import NewerFormat, digest

SAMPLED_ABOVE = 4 << 30
"""The size in bytes above which only samples of a file are hashed."""

_FREE_KEYS = {"name", "output", "cluster", "storage", "logging", "checkpoint", "validation.examples", "train.device"}
_FREE_KEYS |= {"data.workers", "data.cache", "data.test", "sweep", "train.shard"}
_FREE_KEYS_OF_BUILT_IN_TASKS = {"model.revision", "model.also_cache"}
_KEYS_CHANGED_WITH_NOTICE = {"train.micro_batches", "train.gradient_checkpointing", "train.compile"}
_KEYS_CHANGED_WITH_NOTICE |= {"train.exact", "train.threads"}
_FIRST_RELEASES_GUESSES = [("data.encoding", "cp1252"), ("data.token_column", 0), ("data.tag_column", -1)]
_LENGTH_KEYS = ("train.epochs", "train.max_steps")
_KEYS_WITH_REVISION = ("model.pretrained", "model.language_model")
_OTHER_OF_PAIR = {".bin": "idx", ".idx": "bin"}
_NOT_FOR_TORCH = (".h5", ".msgpack", ".onnx", ".ot", ".md")


def input_files(path: Location, key: str) -> list[Location]:
    """Returns the files that an input key names. Raises `InputError` when there are none.

    Those of a data set are the files of its split, and then the files that describe it.
    """
    if isinstance(path, ModelPath):
        files = [file for file in path.files() if not file.name.endswith(_NOT_FOR_TORCH)]
        if not files:
            raise InputError(f"{key}: {path} is not a folder with a model in it.")
        return files
    with _blaming(key):
        if split := find_split(path):
            return split.repository.files([*split.data, *split.descriptions])
        path = fetched(path)
    files = path.glob()
    if files == [path] and path.kind() != "file":
        files = [file for file in (path.suffixed(".bin"), path.suffixed(".idx")) if file.exists()]
    # Either file of a pair of token files stands for both.
    others = [
        Location(file.url[:-3] + other, file.endpoint)
        for file in files
        if (other := _OTHER_OF_PAIR.get(file.name[-4:]))
    ]
    files = sorted({*files, *filter(Location.exists, others)}, key=str)
    if not files:
        problem = "is a folder. Name a file, or a pattern such as folder/*.csv" if path.exists() else "does not exist"
        raise InputError(f"{key}: {path} {problem}.")
    return files


def data_identity(path: Location, key: str) -> dict[str, str]:
    """Returns the digest of an input's content or, for a data set on the hub, its commit and which files are read."""
    if (split := _hub_split(path, key)) and isinstance(split.repository, HubRepository):
        return {"commit": split.repository.commit, "files": digest("\n".join(split.data).encode())}
    return {"content": content_digest(input_files(path, key))}


def content_digest(files: list[Location]) -> str:
    """Returns one hash of the files' content, in their order. Their names play no part."""
    return digest("".join(map(_fingerprint, files)).encode())


def identify(experiment: Experiment, pinned: Mapping[str, str]) -> RunRecord:
    """Returns the experiment's run record, for which it hashes the inputs and resolves hub names to commits.

    A hub model keeps its `pinned` commit, unless the experiment asks for a revision. A data set keeps its commit for
    as long as the experiment names the same revision.
    """
    experiment = with_pinned_data(experiment, pinned)
    identity = {key: value for key, value in flattened(experiment.to_dict()) if not is_free(key, experiment)}
    revisions = data_commits(experiment)
    for named in experiment.inputs():
        key, path = dotted(named.key), named.path
        if is_free(key, experiment):
            if not _hub_split(path, key):  # it is no part of the identity, but it must exist
                input_files(path, key)
        elif isinstance(path, ModelPath):
            if path.on_hub and key == "train.init_from":
                raise InputError(f"{key}: there is no run at {path}. For a hub model, use model.pretrained.")
            if path.on_hub and path.url not in revisions:
                asked = getattr(experiment.model, "revision", None) if key in _KEYS_WITH_REVISION else None
                kept = None if asked else pinned.get(path.url)
                revisions[path.url] = kept or hub_commit(path.url, asked, key)
            identity[key] = model_identity(path, revisions, key)
        else:
            identity[key] = data_identity(path, key)
    chosen = dict(flattened(experiment.model_dump(mode="json", exclude_defaults=True)))
    defaulted = identity.keys() - chosen.keys()
    return RunRecord(identity=identity, revisions=revisions, first_version=VERSION, defaulted=defaulted)


def model_identity(path: ModelPath, revisions: Mapping[str, str], key: str) -> dict[str, str]:
    """Returns a hub model's commit or a folder's digest. Raises `InputError` for a folder with no model."""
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
        change = _describe_change(key, before, after)
        if key in _LENGTH_KEYS and before and after and after > before:
            longer = True
            notices.append(f"{change}. Warm-up steps stay, and later steps follow the new length")
        elif key in _KEYS_CHANGED_WITH_NOTICE or _names_the_first_releases_guess(key, before, after, old):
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


def _names_the_first_releases_guess(key: str, before: Any, after: Any, old: RunRecord) -> bool:
    """Some files that the first release read are now refused until a key names that reading. Their runs must resume."""
    return old.first_version == FIRST_RELEASE and before is None and (key, after) in _FIRST_RELEASES_GUESSES


def _hub_split(path: Location, key: str) -> DataSplit | None:
    with _blaming(key):
        return find_split(path) if is_hub_data(path) else None


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _describe_change(key: str, before: Any, after: Any) -> str:
    if isinstance(before, dict) and isinstance(after, dict):
        if "commit" in before and "commit" in after and before["commit"] != after["commit"]:
            return f"{key} was at commit {before['commit'][:12]} and is at {after['commit'][:12]}"
        return f"the content of {key} has changed"
    return f"{key} was {_describe_value(before)} and is {_describe_value(after)}"


def _describe_value(value: Any) -> str:
    if value is None:
        return "unset"
    return "set" if isinstance(value, dict) else quoted(value)


def is_free(key: str, experiment: Experiment) -> bool:
    """Returns whether a key may change without making a different run."""
    keys = _FREE_KEYS if experiment.has_own_task else _FREE_KEYS | _FREE_KEYS_OF_BUILT_IN_TASKS
    return any(key == free or key.startswith(f"{free}.") for free in keys)


def _run_digest(run: RunFolder, key: str) -> str:
    """Returns the digest of a run's best model, from the hashes that the run has stored.

    It equals the `content_digest` of the downloaded model, if no file of that is large enough to be sampled.
    """
    files = run.models.current().files
    if not files:
        raise InputError(f"{key}: the run {run.root} has no model yet.")
    names = [name for name in sorted(files) if "/" not in name and not name.endswith(_NOT_FOR_TORCH)]
    return digest("".join(files[name].sha256 for name in names).encode())


def _fingerprint(file: Location) -> str:
    """Returns a file's hash.

    Of a very large file it covers only the size and 256 evenly spread MiB, so that a start need not read it all.
    """
    size = file.size()
    if size <= SAMPLED_ABOVE:
        return remembered_digest(file)
    hasher = hashlib.sha256(str(size).encode())
    for index in range(256):
        start = (size - (1 << 20)) * index // 255
        hasher.update(file.read(start, start + (1 << 20)))
    return hasher.hexdigest()
