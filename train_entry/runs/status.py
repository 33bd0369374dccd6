"""A run's status, as its attempts store it and `podtrain status` shows it."""

from typing import Literal

from train_entry.storage.records import Message, Record, Value

State = Literal["pending", "running", "stopped", "succeeded", "failed"]


class Best(Value):
    """The best validation so far."""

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
    """Where a run stands, and why it waits or ended."""

    format: int = 1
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
    """When the status was last written, in seconds since the Unix epoch."""
