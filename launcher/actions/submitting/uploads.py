"""Copies local inputs to `<output>/inputs/<hash>/`, where pods can read them."""

import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, replace

from train_entry.config.document import Key, dotted
from train_entry.config.experiment import Experiment
from train_entry.config.section import ModelPath, NamedPath, PathKey, with_paths
from train_entry.console import log
from train_entry.errors import InputError
from train_entry.runs.folder import RunFolder
from train_entry.runs.starting.adapter_bases import with_named_base
from train_entry.runs.starting.identity import input_files
from train_entry.runs.weights.base_model import BASE_RECORD, copy_base_along
from train_entry.runs.weights.best_model import StoredModel
from train_entry.storage import Location
from train_entry.storage.data_sets.splits import find_split
from train_entry.storage.records import digest, file_digest


@dataclass(frozen=True)
class Upload:
    """The planned copy of the input that one key names."""

    key: Key
    source: PathKey
    folder: Location
    """The destination. It is named after the files' names and content, so it never changes under a job."""
    sizes: dict[str, int]
    """The size of each file, by its path in `folder`."""
    origin: Location | StoredModel
    """The local folder that holds the files or, for a run, the model that it had when the upload was planned."""
    target: Location
    """The path that the pods' experiment names in place of `source`."""

    def execute(self) -> None:
        """Copies the files that the destination lacks."""
        # A write is whole or absent, so a file of the right size is the right file.
        missing = [name for name, size in self.sizes.items() if _size(self.folder / name) != size]
        if missing:
            megabytes = sum(self.sizes[name] for name in missing) / 1e6
            log.info("Uploading %s (%.1f MB) to %s", dotted(self.key), megabytes, self.target)
            if isinstance(self.origin, StoredModel):
                RunFolder(self.source).models.fetch(self.folder, self.origin)
            else:
                for name in missing:
                    (self.folder / name).copy_from(self.origin / name)
        if BASE_RECORD in self.sizes:
            copy_base_along(self.source, self.folder)


def plan_upload(named: NamedPath, output: Location) -> Upload:
    """Returns the upload of one input. It reads the input, and writes nothing."""
    path = named.path
    origin: Location | StoredModel
    split = None
    if isinstance(path, ModelPath) and RunFolder(path).exists():
        origin = RunFolder(path).models.current()
        stored = origin.files
        if not stored:
            raise InputError(f"{dotted(named.key)}: the run {path} has no model yet.")
        sizes = {name: stored[name].size for name in sorted(stored)}
        content = "".join(stored[name].sha256 for name in sizes)
    else:
        files = input_files(path, dotted(named.key))
        if isinstance(path, ModelPath):
            origin = path
        else:
            split = find_split(path)
            origin = split.repository.root if split else _common_folder(path, files)
        sizes = {posixpath.relpath(file.url, origin.url): file.size() for file in files}
        content = digest("".join(map(file_digest, files)).encode())
    folder = output / "inputs" / digest(json.dumps([content, *sizes]).encode())[:16]
    # The files keep their relative paths, so a glob or a prefix names the same ones, in the same order.
    if isinstance(origin, StoredModel) or origin is path:
        target = folder
    elif split:
        target = folder.as_literal().suffixed(path.url.removeprefix(origin.url).lstrip("/."))  # its #choice, if any
    else:
        target = folder.as_literal() / posixpath.relpath(path.url, origin.url)
    return Upload(named.key, path, folder, sizes, origin, target)


def with_local_base(experiment: Experiment) -> Experiment:
    """Returns the experiment with the folder that a local adapter of peft's names as its base among its inputs."""
    origin = experiment.train.init_from
    if not (origin and origin.is_local) or origin.on_hub:
        return experiment
    named = with_named_base(experiment, {})
    base = getattr(named.model, "pretrained", None)
    return named if isinstance(base, ModelPath) and not base.on_hub else experiment


def with_uploads(experiment: Experiment, uploads: Iterable[Upload]) -> Experiment:
    """Returns the experiment with each uploaded input's path replaced by that of its copy."""
    targets = {upload.key: upload.target for upload in uploads}

    def moved(key: Key, path: PathKey) -> PathKey:
        target = targets.get(key)
        if target is None:
            return path
        return replace(path, url=target.url, endpoint=target.endpoint, literal_parts=target.literal_parts)

    return with_paths(experiment, moved)


def _common_folder(path: Location, files: list[Location]) -> Location:
    """Returns the deepest folder of `path` that has no wildcard."""
    return Location(posixpath.commonpath([location.parent.url for location in (path, *files)]))


def _size(file: Location) -> int | None:
    return file.size() if file.kind() == "file" else None
