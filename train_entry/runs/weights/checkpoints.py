"""Stores checkpoints atomically: the manifest is written last, with the size and hash of the other files."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection
from typing import Any

from pydantic import ValidationError

from train_entry.console import log
from train_entry.errors import InputError
from train_entry.pod_contract import VERSION
from train_entry.runs.attempts import ATTEMPT_ID, Attempts, attempt_number
from train_entry.runs.groups import position_of
from train_entry.runs.status import Best
from train_entry.runs.weights.best_model import BestModelStore, StoredModel
from train_entry.storage import Bytes, Location
from train_entry.storage.records import NewerFormat, Record, StoredFile, digest

_FOLDER = re.compile(r"step-(\d{8,})")
_OF_ATTEMPT = r"state\.safetensors|manifest\.json|piece-\d+\.(safetensors|json)"
_OWN_FILE = re.compile(rf"({ATTEMPT_ID}\.({_OF_ATTEMPT})|manifest\.json)(\.\w+\.tmp)?")


class Manifest(Record):
    """The record that commits a checkpoint, and names its files."""

    format: int = 3
    step: int
    attempt: str
    tensors: StoredFile
    """The file of rank 0."""
    pieces: list[StoredFile] = []
    """The files of the other ranks, if the model is sharded."""
    shapes: dict[str, list[int]] = {}
    """The whole shape of each tensor that is stored in pieces."""
    state: dict[str, Any]
    """The state that is not tensors: the loop's progress, and the optimizer's layout."""
    model: StoredModel
    """The best model so far."""
    checksum: str = ""

    @property
    def files(self) -> list[StoredFile]:
        """The files with the tensors."""
        return [self.tensors, *self.pieces]

    @property
    def best(self) -> Best | None:
        """The best validation up to this checkpoint."""
        stored = self.state["progress"]["best"]
        return Best(**stored) if stored else None

    @property
    def position(self) -> int:
        return position_of(self.step, self.state["progress"]["validation_due"])


class Receipt(Record):
    """The record that a rank has stored its piece of a checkpoint."""

    format: int = 1
    file: StoredFile


def _checksum(values: dict[str, Any]) -> str:
    """Returns the checksum of a manifest's values as stored, so that it holds when a later release adds fields."""
    return digest(json.dumps(values | {"checksum": ""}, sort_keys=True, separators=(",", ":")).encode())


class Checkpoints:
    """The `checkpoints/` folder, which has one folder for each stored step."""

    def __init__(
        self, folder: Location, attempts: Attempts, models: BestModelStore, only: list[int] | None = None
    ) -> None:
        """With `only`, the checkpoints of all other steps are left out."""
        self.folder = folder
        self.attempts = attempts
        self.models = models
        self._only = only

    def to_resume(self) -> "Checkpoints":
        """Returns the checkpoints that the run's writer may go on from, which a pending restart narrows down."""
        if (restart := self.attempts.pending_restart()) is None:
            return self
        return Checkpoints(self.folder, self.attempts, self.models, [] if restart.step is None else [restart.step])

    def at(self, step: int) -> Location:
        """Returns the folder of the checkpoint of `step`, which need not exist."""
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Returns the sorted steps of all checkpoint folders, whole or not."""
        if self._only is not None:
            return self._only
        return sorted(int(match[1]) for name in self.folder.names() if (match := _FOLDER.fullmatch(name)))

    def committed(self) -> dict[int, Manifest | None]:
        """Returns each written manifest by its step, with None for a damaged one. No tensors are checked."""
        floor = self.attempts.read_reset().floor
        found: dict[int, Manifest | None] = {}
        for step in self.steps():
            names = self.at(step).names()
            if "manifest.json" in names:
                manifest = self._manifest(step, names)
                if manifest is None or attempt_number(manifest.attempt) > floor:
                    found[step] = manifest
        return found

    def newest(self) -> Manifest | None:
        """Returns the manifest of the newest committed checkpoint. No tensors are checked."""
        return next(iter(_newest_first(self.committed())), None)

    def newest_step(self) -> int:
        """Returns the step of the newest committed checkpoint, or 0 if there is none."""
        manifest = self.newest()
        return manifest.step if manifest else 0

    def tensor_files(self, manifest: Manifest) -> list[Location]:
        return [self.at(manifest.step) / file.name for file in manifest.files]

    def newest_whole(self, step: int | None = None, read: Callable[[Manifest], bool] | None = None) -> Manifest | None:
        """Returns the newest checkpoint that is whole, or that of `step`. Returns None if there never was one.

        `read` gets each candidate in turn, and tells whether its files were whole. By default they are only hashed.
        """
        committed = {at: manifest for at, manifest in self.committed().items() if step in (None, at)}
        damaged = [at for at, manifest in committed.items() if manifest is None]
        for manifest in _newest_first(committed):
            has_tensors = (
                read(manifest) if read else all(map(StoredFile.matches, manifest.files, self.tensor_files(manifest)))
            )
            if has_tensors and self.models.is_whole(manifest.model):
                for at in damaged:
                    log.warning("The checkpoint %s is damaged, and is passed over.", self.at(at))
                return manifest
            damaged.append(manifest.step)
        if damaged:
            raise InputError(
                f"No whole checkpoint to resume: {', '.join(str(self.at(at)) for at in sorted(damaged))} "
                "failed the check of sizes and hashes. Restore the files, or start again with --overwrite."
            )
        return None

    def store_tensors(self, attempt_id: str, step: int, shard: int | None, tensors: Bytes) -> StoredFile:
        """Writes one rank's tensor file. `shard` is None unless the model is sharded.

        Each shard but the first then writes a receipt, from which rank 0 learns the file's size and hash.
        """
        stem = f"{attempt_id}.state" if shard is None else f"{attempt_id}.piece-{shard:05d}"
        file = StoredFile(name=f"{stem}.safetensors", size=len(tensors), sha256=digest(tensors))
        self.attempts.check_current(attempt_id)
        (self.at(step) / file.name).write(tensors)
        if shard:
            Receipt(file=file).write(self.at(step) / f"{stem}.json")
        return file

    def receipts(self, attempt_id: str, step: int, known: Collection[int]) -> dict[int, StoredFile]:
        """Returns the pieces that are stored by now, by their ranks, apart from the `known` ones."""
        matches = filter(
            None, (re.fullmatch(rf"{attempt_id}\.piece-(\d+)\.json", name) for name in self.at(step).names())
        )
        found = {int(each[1]): Receipt.read(self.at(step) / each[0]) for each in matches if int(each[1]) not in known}
        return {index: receipt.file for index, receipt in found.items() if receipt}

    def commit(self, manifest: Manifest) -> None:
        """Writes the manifest, once all its files are stored. Raises `Superseded` if the run was taken over."""
        manifest = manifest.replace(checksum=_checksum(json.loads(manifest.model_dump_json())))
        manifest.write(self.at(manifest.step) / f"{manifest.attempt}.manifest.json")
        self.attempts.check_current(manifest.attempt)
        manifest.write(self.at(manifest.step) / "manifest.json")

    def files(self, step: int) -> list[Location]:
        """Returns the files of the checkpoint of `step`, with the manifest first."""
        return [self.at(step) / name for name in reversed(self.at(step).names()) if _OWN_FILE.fullmatch(name)]

    def remove(self, step: int, up_to: int, sparing: tuple[str, ...]) -> None:
        """Removes the files of the checkpoint of `step`, except those whose names start with one of `sparing`.

        Nothing is removed if an attempt with a number above `up_to` has written there.
        """
        files = self.files(step)
        if any(file.name[0].isdigit() and attempt_number(file.name) > up_to for file in files):
            return
        for file in files:  # the manifest first, so that what is left is no checkpoint
            if not file.name.startswith(sparing):
                file.remove()
        self.at(step).remove_if_empty()

    def discard(self, step: int, writer: str | None, last_attempt: int) -> None:
        """Removes a checkpoint that a restart replaces. The pieces that the attempt `writer` is storing there stay."""
        if writer:
            self.remove(step, attempt_number(writer), sparing=(writer,))
        else:
            self.remove(step, last_attempt, sparing=())

    def _manifest(self, step: int, names: list[str]) -> Manifest | None:
        """Returns the manifest of the newest attempt that committed `step`. `names` are the files in its folder."""
        manifest = _read_manifest(self.at(step) / "manifest.json")
        if manifest is None:
            return None
        # An old pod may have put its own manifest over a newer attempt's, but not over the copy with that attempt's id.
        for name in reversed([name for name in names if re.fullmatch(rf"{ATTEMPT_ID}\.manifest\.json", name)]):
            if attempt_number(name) > attempt_number(manifest.attempt) and (
                newer := _read_manifest(self.at(step) / name)
            ):
                return newer
        return manifest


class Retention:
    """Removes the checkpoints and best models that `checkpoint.keep` does not keep, for one attempt.

    It reads the manifests once, since no other attempt commits any. So its requests do not grow with those that stay.
    """

    def __init__(self, checkpoints: Checkpoints, attempt_id: str, keep: int) -> None:
        self._checkpoints = checkpoints
        self._attempt_id = attempt_id
        self._keep = keep
        self._cleaned_steps: set[int] = set()
        """The kept steps whose folders hold nothing of any other attempt."""

    def after_checkpoint(self, step: int, model: StoredModel) -> None:
        """Removes all checkpoints but that of `step`, whose best model is `model`, and those just before it."""
        checkpoints, attempt = self._checkpoints, self._attempt_id
        steps, earlier = set(checkpoints.steps()), self._kept
        # After the listing, so that a pod that froze and woke up cannot act on what a newer attempt wrote.
        checkpoints.attempts.check_current(attempt)
        before = [each for each in earlier.items() if each[0] < step and each[0] in steps]
        self._kept = dict([(step, (attempt, model)), *before][: self._keep])
        for at in sorted(steps - ((self._cleaned_steps & self._kept.keys()) - {step})):
            # Other ranks may be storing their pieces of a later step already.
            up_to = attempt_number(attempt) - (at > step)
            checkpoints.remove(at, up_to, sparing=(self._kept[at][0], "manifest.json") if at in self._kept else ())
        self._cleaned_steps = set(self._kept)
        self.after_best_model(model)

    def after_best_model(self, model: StoredModel) -> None:
        """Removes the files in `best/` that neither `model` nor a kept checkpoint refers to."""
        self._checkpoints.models.prune(self._attempt_id, [model, *(named for _, named in self._kept.values())])

    @functools.cached_property
    def _kept(self) -> dict[int, tuple[str, StoredModel]]:
        """The attempt and the best model of each kept checkpoint by its step, with the newest first."""
        manifests = _newest_first(self._checkpoints.committed())
        return {manifest.step: (manifest.attempt, manifest.model) for manifest in manifests}


def _read_manifest(file: Location) -> Manifest | None:
    """Returns the manifest in `file`, or None if it is damaged.

    One whose checksum holds, yet which cannot be read, is of a later release and raises `NewerFormat`.
    """
    try:
        values = json.loads(file.read_if_present() or b"")
    except ValueError:
        return None
    if not isinstance(values, dict) or values.get("checksum") != _checksum(values):
        return None
    with contextlib.suppress(ValidationError):
        if (manifest := Manifest.model_validate(values)).format <= Manifest.current_format():
            return manifest
    raise written_by_later_release(file.parent)


def written_by_later_release(checkpoint: Location) -> NewerFormat:
    """Returns the error that asks for an upgrade to read this checkpoint."""
    return NewerFormat(f"The checkpoint {checkpoint} was written by a later podtrain than {VERSION}. Upgrade this one.")


def _newest_first(committed: dict[int, Manifest | None]) -> list[Manifest]:
    """Returns the manifests that are not damaged, by their attempts and then by their steps."""
    manifests = [manifest for manifest in committed.values() if manifest]
    return sorted(manifests, key=lambda manifest: (attempt_number(manifest.attempt), manifest.step), reverse=True)
