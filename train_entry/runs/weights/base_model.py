"""The frozen model that a LoRA adapter belongs to: how it is named, where it is found, and its copy in a run folder."""

from collections.abc import Iterator, Sequence

from pydantic import Field

from train_entry.config.section import ModelPath
from train_entry.errors import InputError
from train_entry.runs.folder import BASE_MODELS, RunFolder
from train_entry.runs.starting.identity import content_digest, has_content, input_files
from train_entry.storage import Location
from train_entry.storage.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_RECORD, MODEL_CONFIG
from train_entry.storage.records import Record

ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_CONFIG, BASE_RECORD)
"""The files that an adapter's folder has and a plain model's has not."""


class BaseRecord(Record):
    """The record in an adapter's folder that identifies its base model, by a commit or by its content."""

    format: int = 1
    name: str
    """The model's name on the hub, or the folder that it lay in."""
    commit: str | None = Field(None, pattern=r"^[0-9a-f]{40}$")
    content: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    """The digest of the folder's files."""

    def copy_in(self, root: Location) -> Location:
        """Returns the folder in which a run or a download keeps its copy."""
        assert self.content
        return root / BASE_MODELS / self.content[:16]

    def find(self, near: Sequence[Location]) -> Location:
        """Returns a folder with exactly this base. `near` has the adapter's folder or run, and any other likely one."""
        named = Location(self.name, next((place.endpoint for place in near if place.endpoint), None))
        places = dict.fromkeys([named, *(place for root in near for place in self._places_near(root))])
        for place in sorted(places, key=lambda place: not place.is_local):
            if has_content(_model_files(place), self.content):
                return place
        problem = "has changed since training" if _model_files(named) else "is no longer there"
        raise InputError(
            f"The adapter's base model, {self.name}, {problem}, and no copy of it lies with the adapter. Put it back, "
            "or fetch the adapter with `podtrain download`, which brings its run's copy along."
        )

    def is_uploaded_to(self, root: Location) -> bool:
        """Tells whether the base is an input that `submit` copied into this run's folder."""
        return self.name == self._upload_in(root).url

    def store(self, source: Location, root: Location) -> None:
        """Copies the base from the folder `source` into `root`, unless it is there already."""
        target = self.copy_in(root)
        files = _model_files(source)
        # A write is whole or absent, so a copy that was cut short lacks whole files.
        missing = [file for file in files if _size_if_any(target / file.name) != file.size()]
        for file in missing:
            (target / file.name).copy_from(file)
        if not files or (missing and not has_content(_model_files(target), self.content)):
            target.remove_files(file.name for file in missing)
            target.remove_if_empty()
            raise InputError(f"The base model {source} changed before it was copied to {target}. Put it back.")

    def _places_near(self, root: Location) -> Iterator[Location]:
        for folder in (root, root.parent) if root.name == "model" else (root,):
            yield from (self.copy_in(folder), self._upload_in(folder))
            yield from (folder / BASE_MODELS).folders()  # a copy may be named after a digest of samples
        yield root

    def _upload_in(self, root: Location) -> Location:
        return root / "inputs" / Location(self.name).name


def base_in_folder(path: Location, local_copy: Location) -> BaseRecord:
    """Returns the record of a base that is not on the hub. `path` is a folder or a run, as the experiment names it."""
    folder = path / "model" if RunFolder(path).exists() else path
    files = _model_files(local_copy)
    return BaseRecord(name=folder.url, content=content_digest(files) if files else None)


def copy_base_along(origin: Location, target: Location) -> None:
    """Gives `target`, a copy of the model at `origin`, the base too, if the model is an adapter that needs one."""
    record = BaseRecord.read(target / BASE_RECORD)
    if record and record.content:
        record.store(record.find([origin]), target)


def _model_files(folder: Location) -> list[Location]:
    try:
        return input_files(ModelPath(folder.url, folder.endpoint), "model")
    except InputError:
        return []


def _size_if_any(file: Location) -> int | None:
    return file.size() if file.kind() == "file" else None
