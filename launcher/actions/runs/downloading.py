"""`download` copies a run's model to a folder, as it is or with its adapter merged into the base."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from launcher.actions.runs.locating import Locator
from train_entry.commands.export.folder import write_export
from train_entry.commands.models import Step, export_model
from train_entry.config.document import flattened
from train_entry.config.loop import Precision
from train_entry.console import advising_in_python, log
from train_entry.errors import InputError, StorageError, listed, quoted
from train_entry.runs.folder import RunFolder
from train_entry.runs.starting.inputs import canonical_url
from train_entry.runs.status import JobReference
from train_entry.runs.weights.base_model import BASE_RECORD, BaseRecord
from train_entry.runs.weights.best_model import weights_last
from train_entry.runs.weights.model_card import CARD
from train_entry.storage import Location
from train_entry.storage.records import file_digest
from train_entry.storage.scratch import scratch_folder

_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# The files that transformers, peft or a built-in task would take for a part of the model beside them.
_MODEL_FILE = re.compile(
    rf"{_WEIGHTS.pattern}|((adapter|model|generation|tokenizer|(video_)?(pre)?processor)_)?config\.json"
    r"|(podtrain|base_model|probe|lexicon|tokenizer|tekken|special_tokens_map|added_tokens)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/.+\.jinja|(target_)?vocab\.(txt|json)|merges\.txt"
    r"|(spiece|spm|sentencepiece\.bpe|tokenizer)\.model|(source|target)\.spm|language_model/[^/]+"
)
_EDITABLE = re.compile(r"(README\.md|Modelfile)(\.new)*")
_UPLOADS = ".podtrain-uploads"
_OTHER_FILES = ".podtrain-files.json"
"""The list of a download's files that have none of those names, so that the next download can remove them.

Those that people edit have their digests there.
"""


def download(
    run: str | os.PathLike[str] | Location | JobReference,
    target: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    merge: bool = False,
    dtype: Precision | None = None,
    step: Step | None = None,
    context: str | None = None,
    namespace: str | None = None,
) -> None:
    """Does what `podtrain download` does."""
    if dtype not in (None, *get_args(Precision)):
        raise InputError(f"dtype: expected one of {listed(get_args(Precision))}, not {quoted(dtype)}.")
    locator = Locator(overrides or {}, context, namespace)
    with advising_in_python({"--merge": "merge=True", "--dtype": "dtype", "--step": "step"}):
        source = locator.run_folder(str(run))
        download_model(source, Location.parse(target, source.root.endpoint), merge, locator.overrides, step, dtype)


def download_model(
    run: RunFolder,
    target: Location,
    merge: bool = False,
    overrides: Mapping[str, Any] | None = None,
    step: Step | None = None,
    dtype: Precision | None = None,
) -> None:
    """Copies the best model, or that of `step`. It replaces only an earlier download that the run does not need.

    Nothing of that is touched until the new model and its base are whole. A `dtype` implies `merge`.
    """
    _check_can_replace(run, target, list(run.models.current().files))
    with _staging_for(target) as staging:
        if merge or dtype:
            write_export(run, staging.path, dict(overrides or {}), step, dtype)
        elif step is None:
            run.models.fetch(staging)
        else:
            export_model(run, staging.path, dict(overrides or {}), step)
        _make_way_for_users_files(target, staging)
        names = list(staging.walk())
        _check_can_replace(run, target, names)
        base_copy = None
        if (base := BaseRecord.read(staging / BASE_RECORD)) and base.content:
            base.store(base.find([run.root, target]), target)  # under its own digest, so beside any earlier base
            base_copy = base.copy_in(target)
        had_model = (target / CARD).exists()
        with _staged_on_store_of(target, staging, names) as ready:
            _replace_files(target, ready, names)
    if had_model:
        RunFolder(target).remove_base_models(but=base_copy)


@contextlib.contextmanager
def _staging_for(target: Location) -> Iterator[Location]:
    """Yields an empty local folder, from which files can be renamed into a local `target`."""
    is_new = not target.exists()
    try:
        if target.is_local:
            target.path.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.path if target.is_local else None) as staging:
            yield Location(str(staging))
    except OSError as error:
        raise InputError(f"Cannot write the model to {target}: {error.strerror or error}.") from error
    finally:
        if is_new:
            target.remove_if_empty()


@contextlib.contextmanager
def _staged_on_store_of(target: Location, staging: Location, names: list[str]) -> Iterator[Location]:
    """Yields a folder with the staged files on the target's own store, so that the slow upload comes first."""
    if target.is_local:
        yield staging
        return
    uploaded = target / _UPLOADS
    try:
        for name in names:
            (uploaded / name).copy_from(staging / name)
        yield uploaded
    finally:
        with contextlib.suppress(StorageError):  # the next download removes them
            uploaded.remove_tree()


def _replace_files(target: Location, staging: Location, names: list[str]) -> None:
    """Puts the staged files in the place of the earlier download.

    The earlier weights go first and the new ones come last, so a folder that a kill leaves in between loads as neither
    model. It always has a card, by which the next download knows that it may replace it.
    """
    earlier = _earlier_files(target)
    target.remove_files(n for n in reversed(weights_last(earlier)) if n not in names or _WEIGHTS.fullmatch(n))
    if others := [name for name in names if not _MODEL_FILE.fullmatch(name)]:
        digests = {name: file_digest(staging / name) if _EDITABLE.fullmatch(name) else None for name in others}
        (target / _OTHER_FILES).write(json.dumps(digests))
    else:
        (target / _OTHER_FILES).remove()
    for name in sorted(weights_last(names), key=lambda name: name != CARD):
        (staging / name).move_to(target / name)


def _make_way_for_users_files(target: Location, staging: Location) -> None:
    """Renames a staged model card or Modelfile if the user has written or edited the one in `target`."""
    users = set(target.names()) - set(_earlier_files(target))
    for name in filter(_EDITABLE.fullmatch, users.intersection(staging.names())):
        free_name = name
        while free_name in users:
            free_name += ".new"
        (staging / name).move_to(staging / free_name)
        log.warning("%s is yours, and stays as it is. The one for this model is %s.", target / name, free_name)


def _earlier_files(target: Location) -> list[str]:
    """Returns the files of the model in `target`, without its base, and without any that the user added or edited."""
    if not (target / CARD).exists():
        return []
    others: dict[str, str | None] = {}
    with contextlib.suppress(ValueError, TypeError):  # a damaged list names nothing
        stored = json.loads((target / _OTHER_FILES).read_if_present() or "[]")
        others = stored if isinstance(stored, dict) else dict.fromkeys(stored)

    def is_ours(name: str) -> bool:
        return name in others and (not others[name] or others[name] == file_digest(target / name))

    return [name for name in target.walk() if _MODEL_FILE.fullmatch(name) or is_ours(name)]


def _check_can_replace(run: RunFolder, target: Location, names: list[str]) -> None:
    if CARD in (present := target.names()):
        _check_is_only_a_download(run, Location(canonical_url(target), target.endpoint))
        return
    is_for_transformers = BASE_RECORD in names or "config.json" in names
    if clashes := [name for name in present if name in names or (is_for_transformers and _MODEL_FILE.fullmatch(name))]:
        raise InputError(f"{target} already holds {listed(clashes)}. Choose another folder.")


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
