"""The best model: attempt-unique files under `best/`, and the copy of them that is `model/`."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import field_validator

from train_entry.errors import InputError
from train_entry.runs.attempts import ATTEMPT_ID, Attempts, attempt_number
from train_entry.runs.records import Record, StoredFile, file_digest
from train_entry.storage import Location

BLOB = re.compile(rf"{ATTEMPT_ID}-[0-9a-f]{{16}}(\.\w+\.tmp)?")


class StoredModel(Record):
    step: int
    metrics: dict[str, float | None]
    files: dict[str, StoredFile]
    """By their names in `model/`. Empty when an attempt began with no model."""

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: dict[str, StoredFile]) -> dict[str, StoredFile]:
        if any(part in ("", ".", "..") for name in files for part in name.split("/")):
            raise ValueError("a file lies outside the model's folder")
        return files


NO_MODEL = StoredModel(step=0, metrics={}, files={})


class Models:
    def __init__(self, root: Location, attempts: Attempts) -> None:
        self.root = root
        self.attempts = attempts
        self.blobs = root / "best"
        self.copy = root / "model"

    def current(self) -> StoredModel:
        """The model that the newest attempt names."""
        floor = self.attempts.reset().floor
        for attempt_id in reversed(self.attempts.ids()):
            if attempt_number(attempt_id) > floor and (model := StoredModel.read(self._pointer(attempt_id))):
                return model
        return NO_MODEL

    def store(self, attempt_id: str, files: Mapping[str, Path], previous: StoredModel) -> dict[str, StoredFile]:
        """Uploads the files that `previous` does not hold already."""
        stored = {}
        for name, path in files.items():
            source = Location(str(path))
            sha256 = file_digest(source)
            if name in previous.files and previous.files[name].sha256 == sha256:
                stored[name] = previous.files[name]
            else:
                stored[name] = StoredFile(name=f"{attempt_id}-{sha256[:16]}", size=source.size(), sha256=sha256)
                (self.blobs / stored[name].name).copy_from(source)
        return stored

    def publish(self, attempt_id: str, model: StoredModel, previous: StoredModel, files: Mapping[str, Path]) -> None:
        """Makes `model` the current one, where `model/` holds `previous`."""
        model.write(self._pointer(attempt_id))
        for name in _weights_last(model.files):
            if previous.files.get(name) != model.files[name]:
                (self.copy / name).copy_from(Location(str(files[name])))
        self._write_scores(model)

    def restore(self, attempt_id: str, model: StoredModel) -> None:
        """Makes `model` the current one, whatever `model/` holds."""
        stale = set(self.current().files) - set(model.files)
        model.write(self._pointer(attempt_id))
        for name in stale:
            (self.copy / name).remove()
        if stale and not model.files:
            (self.root / "best_metrics.csv").remove()
        self.repair(model)

    def repair(self, model: StoredModel) -> None:
        """Mends each file in `best/` and `model/` from its twin."""
        for name in _weights_last(model.files):
            file = model.files[name]
            twins = [self.blobs / file.name, self.copy / name]
            damaged = [twin for twin in twins if not file.matches(twin)]
            if len(damaged) == 2:
                raise self._damaged(name)
            for twin in damaged:
                twin.copy_from(twins[1 - twins.index(twin)])
        self._write_scores(model)

    def is_whole(self, model: StoredModel) -> bool:
        return all(
            file.matches(self.blobs / file.name) or file.matches(self.copy / name) for name, file in model.files.items()
        )

    def fetch(self, target: Location) -> None:
        """Copies the current model, verified, to a folder."""
        model = self.current()
        if not model.files:
            raise InputError(f"{self.root} has no model yet. One is stored at each validation with a new best.")
        for name in _weights_last(model.files):
            file = model.files[name]
            for source in (self.blobs / file.name, self.copy / name):
                if source.exists():
                    (target / name).copy_from(source)
                    if file.matches(target / name):
                        break
                    (target / name).remove()
            else:
                raise self._damaged(name)

    def prune(self, attempt_id: str, wanted: Iterable[StoredModel]) -> None:
        kept = {file.name for model in wanted for file in model.files.values()}
        for name in filter(BLOB.fullmatch, self.blobs.names()):
            if name not in kept and attempt_number(name) <= attempt_number(attempt_id):
                (self.blobs / name).remove()

    def _pointer(self, attempt_id: str) -> Location:
        return self.attempts.folder / attempt_id / "model.json"

    def _damaged(self, name: str) -> InputError:
        return InputError(f"{self.copy / name} is missing or damaged, and so is its twin in {self.blobs}.")

    def _write_scores(self, model: StoredModel) -> None:
        if model.metrics:
            table = io.StringIO()
            csv.writer(table, lineterminator="\n").writerows(model.metrics.items())
            (self.root / "best_metrics.csv").write(table.getvalue())


def _weights_last(names: Iterable[str]) -> list[str]:
    """So that a folder with weights in it is loadable."""
    return sorted(names, key=lambda name: (name == "model.safetensors", name))
