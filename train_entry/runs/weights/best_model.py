"""Stores the best model twice: as attempt-unique files under `best/`, and as the loadable copy that is `model/`."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import field_validator

from train_entry.errors import InputError, StorageError
from train_entry.runs.attempts import ATTEMPT_ID, Attempts, attempt_number
from train_entry.storage import Location
from train_entry.storage.reader import ChangedWhileRead
from train_entry.storage.records import Record, StoredFile, file_digest
from train_entry.storage.scratch import scratch_folder

BLOB = re.compile(rf"{ATTEMPT_ID}-[0-9a-f]{{16}}(\.\w+\.tmp)?")

_MAX_FETCHES = 10


class StoredModel(Record):
    """The record of a best model: its step, its scores and its files under `best/`."""

    format: int = 1
    step: int
    metrics: dict[str, float | None]
    files: dict[str, StoredFile]
    """The files by their names in `model/`. It is empty when an attempt began with no model."""

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: dict[str, StoredFile]) -> dict[str, StoredFile]:
        if any(part in ("", ".", "..") for name in files for part in name.split("/")):
            raise ValueError("a file lies outside the model's folder")
        return files


NO_MODEL = StoredModel(step=0, metrics={}, files={})


class BestModelStore:
    """The files of a run's best model. Each lies in `best/` and in `model/`, and either copy can repair the other."""

    def __init__(self, root: Location, attempts: Attempts) -> None:
        self.root = root
        self.attempts = attempts
        self.blobs = root / "best"
        self.copy = root / "model"

    def current(self) -> StoredModel:
        """Returns the model of the newest attempt that recorded one, or `NO_MODEL`."""
        floor = self.attempts.read_reset().floor
        for attempt_id in reversed(self.attempts.ids()):
            if attempt_number(attempt_id) > floor and (model := StoredModel.read(self._record_file(attempt_id))):
                return model
        return NO_MODEL

    def store(self, attempt_id: str, files: Mapping[str, Path], previous: StoredModel) -> dict[str, StoredFile]:
        """Uploads to `best/` the files that `previous` does not hold already, and returns all by name."""
        stored = {}
        for name, path in files.items():
            source = Location(str(path))
            sha256 = file_digest(source)
            kept = previous.files.get(name)
            if kept and kept.sha256 == sha256 and (self.blobs / kept.name).exists():
                stored[name] = kept
            else:
                stored[name] = StoredFile(name=f"{attempt_id}-{sha256[:16]}", size=source.size(), sha256=sha256)
                (self.blobs / stored[name].name).copy_from(source)
        return stored

    def publish(self, attempt_id: str, model: StoredModel, previous: StoredModel, files: Mapping[str, Path]) -> None:
        """Makes `model` the current one, where `model/` holds `previous`."""
        model.write(self._record_file(attempt_id))
        for name in weights_last(model.files):
            if previous.files.get(name) != model.files[name] or not (self.copy / name).exists():
                (self.copy / name).copy_from(Location(str(files[name])))
        self.copy.remove_files(previous.files.keys() - model.files.keys())  # one file of weights would hide several
        self._write_scores(model)

    def restore(self, attempt_id: str, model: StoredModel) -> None:
        """Makes `model` the current one, whatever `model/` holds."""
        stale = set(self.current().files) - set(model.files)
        model.write(self._record_file(attempt_id))
        self.copy.remove_files(stale)
        if stale and not model.files:
            (self.root / "best_metrics.csv").remove()
        self.repair(model)

    def remove_copy(self, attempt_ids: Iterable[str]) -> None:
        """Removes the scores, and the files in `model/` that any of these attempts put there."""
        models = filter(None, (StoredModel.read(self._record_file(attempt_id)) for attempt_id in attempt_ids))
        self.copy.remove_files(reversed(weights_last({name for model in models for name in model.files})))
        self.copy.remove_if_empty()
        (self.root / "best_metrics.csv").remove()

    def repair(self, model: StoredModel) -> None:
        """Replaces each damaged file in `best/` or `model/` with its other copy."""
        for name in weights_last(model.files):
            file = model.files[name]
            copies = [self.blobs / file.name, self.copy / name]
            damaged = [copy for copy in copies if not file.matches(copy)]
            if len(damaged) == 2:
                raise self._damaged(name)
            for copy in damaged:
                copy.copy_from(copies[1 - copies.index(copy)])
        self._write_scores(model)

    def restore_missing(self, model: StoredModel) -> None:
        """Repairs the model if any of its files was removed. Unlike `repair`, it reads nothing when all are there."""
        copies = [copy for name, file in model.files.items() for copy in (self.blobs / file.name, self.copy / name)]
        if not all(map(Location.exists, copies)):
            self.repair(model)

    def is_whole(self, model: StoredModel) -> bool:
        """Returns whether each of the model's files has at least one undamaged copy."""
        return all(
            file.matches(self.blobs / file.name) or file.matches(self.copy / name) for name, file in model.files.items()
        )

    def fetch(self, target: Location, model: StoredModel | None = None) -> StoredModel:
        """Copies `model`, or else the current one, to a folder, and returns it. All is verified first."""
        try:
            if target.is_local:
                target.path.mkdir(parents=True, exist_ok=True)
            with scratch_folder(target.path if target.is_local else None) as scratch:
                staging = Location(str(scratch))
                fetched = self._stage(staging, model)
                for name in weights_last(fetched.files):
                    if target.is_local:
                        (staging / name).move_to(target / name)
                    else:
                        (target / name).copy_from(staging / name)
        except OSError as error:
            raise InputError(f"Cannot write the model to {target}: {error.strerror or error}.") from error
        return fetched

    def _stage(self, staging: Location, wanted: StoredModel | None) -> StoredModel:
        """Copies `wanted`, or else the current model, to `staging`, and returns the one that it copied.

        A live run removes a best model once it has stored a better one, so the copy may have to start again.
        """
        for _ in range(_MAX_FETCHES):
            model = wanted or self.current()
            if not model.files:
                raise InputError(f"{self.root} has no model yet. One is stored at each validation with a new best.")
            lost = next((name for name in model.files if not self._copy_verified(model, name, staging / name)), None)
            if lost is None:
                return model
            if self.current() == model:
                raise self._damaged(lost)
            if wanted:
                break
        raise StorageError(f"The run in {self.root} replaced its best model while that was being read. Try again.")

    def _copy_verified(self, model: StoredModel, name: str, target: Location) -> bool:
        file = model.files[name]
        if file.matches(target):
            return True
        for source in (self.blobs / file.name, self.copy / name):
            try:
                target.copy_from(source)
            except ChangedWhileRead:
                continue
            except (InputError, FileNotFoundError):
                if source.exists():
                    raise
            else:
                if file.matches(target):
                    return True
        return False

    def _record_file(self, attempt_id: str) -> Location:
        return self.attempts.folder / attempt_id / "model.json"

    def _damaged(self, name: str) -> InputError:
        return InputError(f"{self.copy / name} is missing or damaged, and so is its twin in {self.blobs}.")

    def _write_scores(self, model: StoredModel) -> None:
        if model.metrics:
            table = io.StringIO()
            csv.writer(table, lineterminator="\n").writerows(model.metrics.items())
            (self.root / "best_metrics.csv").write(table.getvalue())


def weights_last(names: Iterable[str]) -> list[str]:
    """Returns the names sorted with the weights last, so that a folder with weights in it is loadable."""
    last = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
    return sorted(names, key=lambda name: (name in last, name))
