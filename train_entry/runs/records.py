"""The JSON records of a run folder. Each carries the version of the folder's format."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, ValidationError

from train_entry.errors import InputError, Refused
from train_entry.redaction import without_secrets
from train_entry.storage import Bytes, Location

FORMAT = 1

State = Literal["pending", "running", "stopped", "succeeded", "failed"]
Message = Annotated[str, PlainSerializer(without_secrets)]
"""Free text, such as an error's. It loses its secrets whenever it is stored or printed as JSON."""


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Record(Value):
    format: int = FORMAT

    @classmethod
    def read(cls, file: Location) -> Self | None:
        """None when the file is absent or damaged."""
        content = file.read_if_present()
        try:
            values = json.loads(content or b"")
            if isinstance(values, dict) and values.get("format") in range(1, FORMAT + 1):
                return cls.from_stored(values)
        except (ValueError, ValidationError):
            return None
        if isinstance(values, dict) and isinstance(values.get("format"), int) and values["format"] > FORMAT:
            raise NewerFormat(f"{file} has format {values['format']}, and this podtrain reads {FORMAT}. Upgrade it.")
        return None

    @classmethod
    def required(cls, file: Location) -> Self:
        if (record := cls.read(file)) is None:
            raise InputError(f"{file} is missing or damaged.")
        return record

    @classmethod
    def from_stored(cls, values: dict[str, Any]) -> Self | None:
        """Of this format or an earlier one, which is where to convert it."""
        return cls.model_validate(values)

    def write(self, file: Location) -> None:
        file.write(self.model_dump_json(indent=1) + "\n")


class NewerFormat(Refused):
    """A later podtrain wrote this."""


class StoredFile(Value):
    name: str = Field(pattern=r"^\w[\w.-]*$")
    size: int
    sha256: str

    def matches(self, file: Location) -> bool:
        try:
            return file.size() == self.size and file_digest(file) == self.sha256
        except FileNotFoundError:
            return False


def digest(content: Bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_digest(file: Location) -> str:
    hasher = hashlib.sha256()
    for chunk in file.chunks():
        hasher.update(chunk)
    return hasher.hexdigest()


class Best(Value):
    step: int
    metric: str
    value: float


class JobReference(Value):
    """The cluster job that was last submitted for a run."""

    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind}/{self.namespace}/{self.name}"


class Status(Record):
    state: State
    name: str = ""
    step: int = 0
    total_steps: int | None = None
    attempts: int = 0
    best: Best | None = None
    reason: Message | None = None
    exit_code: int | None = None
    seconds_left: float | None = None
    job: JobReference | None = None
    updated: float = 0
    """Seconds since the Unix epoch."""
