"""Tells whether a start is the same run as before, by its keys and by the content (never the paths) of its inputs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field

from train_entry.config.document import dotted, flattened
from train_entry.config.experiment import Experiment, cache_of
from train_entry.config.mixture import key_within_source
from train_entry.config.section import ModelPath, Section
from train_entry.console import log
from train_entry.errors import InputError, Refused, quoted
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.old_records import sampled_digest
from train_entry.runs.starting.adapter_bases import INIT_FROM, base_commits, check_origin, foreign_base, with_named_base
from train_entry.runs.starting.pinning import data_commits, with_pinned_data
from train_entry.storage import Location
from train_entry.storage.cache import remembered_digest
from train_entry.storage.data_sets.address import is_hub_data
from train_entry.storage.data_sets.repository import HubSnapshot
from train_entry.storage.data_sets.splits import DataSplit, fetch_if_on_hub, find_split
from train_entry.storage.hub import hub_commit
from train_entry.storage.records import digest

_FREE_KEYS = {"name", "output", "cluster", "storage", "logging", "checkpoint", "validation.examples", "train.device"}
_FREE_KEYS |= {"data.workers", "data.cache", "data.test", "sweep", "train.shard", "validation.scorers_folder"}
_FREE_KEYS_OF_BUILT_IN_TASKS = {"model.revision", "model.also_cache"}
_KEYS_CHANGED_WITH_NOTICE = {"train.micro_batches", "train.gradient_checkpointing", "train.compile"}
_KEYS_CHANGED_WITH_NOTICE |= {"train.exact", "train.threads", "validation.batch_size"}
_KEYS_OF_VALIDATION = ("validation.", "model.generation.")
_LENGTH_KEYS = ("train.epochs", "train.max_steps")
_KEYS_WITH_REVISION = ("model.pretrained", "model.language_model")
_OTHER_OF_PAIR = {".bin": "idx", ".idx": "bin"}
_NOT_FOR_TORCH = (".h5", ".msgpack", ".onnx", ".ot", ".md")


class NewRecord(RunRecord):
    """The record of a new start, with what is needed to compare it with a stored one."""

    format: int = RunRecord.current_format()
    """It is stored as a `RunRecord`."""
    defaulted: set[str] = Field(default_factory=set, exclude=True)
    """The keys of `identity` that have their default. A run that began before such a key existed is still the same."""
    paths: dict[str, Any] = Field(default_factory=dict, exclude=True)
    """The `Location` that each input key names."""


def input_files(path: Location, key: str) -> list[Location]:
    """Returns the files that an input key names. Raises `InputError` when there are none.

    Those of a data set are the files of its split, and then the files that describe it.
    """
    if isinstance(path, ModelPath):
        files = [file for file in path.files() if not file.name.endswith(_NOT_FOR_TORCH)]
        if not files:
            raise InputError(f"{key}: {path} is not a folder with a model in it.")
        return files
    with _naming_key(key):
        if split := find_split(path):
            return split.repository.files([*split.data, *split.descriptions])
        path = fetch_if_on_hub(path)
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


def data_identity(path: Location, key: str, cache: Location | None = None) -> dict[str, str]:
    """Returns the digest of an input's content or, for a data set on the hub, its commit and which files are read."""
    if (split := _hub_split(path, key)) and isinstance(split.repository, HubSnapshot):
        return {"commit": split.repository.commit, "files": digest("\n".join(split.data).encode())}
    return {"content": content_digest(input_files(path, key), cache)}


def model_identity(
    path: ModelPath, revisions: Mapping[str, str], key: str, cache: Location | None = None
) -> dict[str, str]:
    """Returns a hub model's commit or a folder's digest. Raises `InputError` for a folder with no model.

    A teacher that is another program's adapter only names its base, so the base's commit or digest is added.
    """
    own = _identity_of_files(path, revisions, key, cache)
    if key == "distill.teacher" and (base := foreign_base(path, revisions, key)):
        return own | {"base": next(iter(_identity_of_files(base[0], revisions, key, cache).values()))}
    return own


def _identity_of_files(
    path: ModelPath, revisions: Mapping[str, str], key: str, cache: Location | None
) -> dict[str, str]:
    if path.on_hub:
        return {"commit": revisions[path.url]}
    if (run := RunFolder(path)).exists():
        return {"content": _run_digest(run, key)}
    return {"content": content_digest(input_files(path, key), cache)}


def is_same_value(stored: Any, value: Any, path: Location | None, key: str) -> bool:
    """Returns whether a key's stored value is its present one. For an input, `value` is the identity of `path`."""
    if stored == value:
        return True
    are_digests = all(isinstance(each, dict) and each.keys() == {"content"} for each in (stored, value))
    return path is not None and are_digests and stored["content"] == sampled_digest(input_files(path, key))


def content_digest(files: list[Location], cache: Location | None = None) -> str:
    """Returns one hash of all the files' bytes, in their order. Their names play no part.

    `cache` is a run's, where `share_digests` may have left the hashes of the largest.
    """
    return digest("".join(remembered_digest(file, cache) for file in files).encode())


def has_content(files: list[Location], stored: str | None) -> bool:
    """Returns whether `stored` is the files' `content_digest`, as this release or an earlier one computed it."""
    return bool(files and stored) and (stored == content_digest(files) or stored == sampled_digest(files))


def identify(experiment: Experiment, pinned: Mapping[str, str]) -> NewRecord:
    """Returns the experiment's run record, for which it hashes the inputs and resolves hub names to commits.

    A hub model keeps its `pinned` commit, unless the experiment asks for a revision. A data set keeps its commit for
    as long as the experiment names the same revision.
    """
    of_bases = base_commits(experiment, pinned)
    experiment = with_named_base(with_pinned_data(experiment, pinned), pinned)
    values = experiment.to_dict()
    if experiment.train.init_from and isinstance(lora := getattr(experiment.model, "lora", None), Section):
        values["model"]["lora"] = lora.model_dump(mode="json", exclude_none=True)  # with the keys that are left open
    identity = {key: value for key, value in flattened(values) if not is_free(key, experiment)}
    revisions, cache = data_commits(experiment) | of_bases, cache_of(experiment)
    for named in experiment.inputs():
        key, path = dotted(named.key), named.path
        if is_free(key, experiment):
            if not _hub_split(path, key):  # it is no part of the identity, but it must exist
                input_files(path, key)
        elif isinstance(path, ModelPath):
            if key == INIT_FROM:
                check_origin(path, pinned)
            if path.on_hub and path.url not in revisions:
                asked = getattr(experiment.model, "revision", None) if key in _KEYS_WITH_REVISION else None
                kept = None if asked else pinned.get(path.url)
                revisions[path.url] = kept or hub_commit(path.url, asked, key)
            identity[key] = model_identity(path, revisions, key, cache)
        else:
            identity[key] = data_identity(path, key, cache)
    chosen = dict(flattened(experiment.model_dump(mode="json", exclude_defaults=True)))
    paths = {dotted(named.key): named.path for named in experiment.inputs()}
    return NewRecord(identity=identity, revisions=revisions, defaulted=identity.keys() - chosen.keys(), paths=paths)


def changed_keys(old: RunRecord, new: NewRecord) -> list[str]:
    """Returns the keys that differ. One that did not exist when `old` was stored may have its default."""
    before, after = _values_to_compare(old, new)
    keys = before.keys() | (new.identity.keys() - new.defaulted)
    if old.build.always_lenient:
        keys.discard("data.lenient")
    return sorted(key for key in keys if not is_same_value(before.get(key), after.get(key), new.paths.get(key), key))


def check_same_run(output: Location, old: RunRecord, new: NewRecord) -> bool:
    """Refuses changes that would make a different run. Returns whether it was lengthened."""
    refused, notices, longer = [], [], False
    for key in changed_keys(old, new):
        before, after = (values.get(key) for values in _values_to_compare(old, new))
        change = _describe_change(key, before, after)
        is_scorer = key.startswith("validation.scorers")  # a start forgets the best score of a scorer that has changed
        if key in _LENGTH_KEYS and before and after and after > before:
            longer = True
            notices.append(f"{change}. Warm-up steps stay, and later steps follow the new length")
        elif key in _KEYS_CHANGED_WITH_NOTICE or is_scorer or (key, before, after) in old.build.guesses:
            notices.append(change)
        elif key.startswith(_KEYS_OF_VALIDATION) and not RunFolder(output).models.current().files:
            notices.append(change)  # no validation has succeeded, so there is no score that a later one must match
        else:
            refused.append(change)
    if refused:
        old.check_is_not_newer(output)
        raise Refused(
            f"{output} holds a different experiment: {'; '.join(refused)}. "
            "Choose another output, or start again with --overwrite."
        )
    for notice in notices:
        log.info("Notice: %s. The result may differ from that of a run with this setting from the start.", notice)
    return longer


def _values_to_compare(old: RunRecord, new: RunRecord) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the keys of both records, with the stored run's choice wherever one leaves it to the first start."""
    return old.identity | old.chosen_keys, new.identity | old.build.chosen_keys(new.identity)


def _hub_split(path: Location, key: str) -> DataSplit | None:
    with _naming_key(key):
        return find_split(path) if is_hub_data(path) else None


@contextlib.contextmanager
def _naming_key(key: str) -> Iterator[None]:
    """Puts the experiment key before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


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
    key = dotted(key_within_source(tuple(key.split(".")))) if experiment.data.named_sources else key
    return any(key == free or key.startswith(f"{free}.") for free in keys)


def _run_digest(run: RunFolder, key: str) -> str:
    """Returns the digest of a run's best model, from the hashes that the run has stored.

    It equals the `content_digest` of the downloaded model.
    """
    files = run.models.current().files
    if not files:
        raise InputError(f"{key}: the run {run.root} has no model yet.")
    names = [name for name in sorted(files) if "/" not in name and not name.endswith(_NOT_FOR_TORCH)]
    return digest("".join(files[name].sha256 for name in names).encode())
