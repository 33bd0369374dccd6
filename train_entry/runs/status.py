"""A run's status, as its attempts store it and `podtrain status` shows it."""

from typing import Any, Literal, Self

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
    nodes: int = 0
    """How many nodes train now."""
    goodput: float | None = None
    """The share of the asked-for nodes' time, since the first step, that went into work which was kept."""
    useful_seconds: float = 0
    lost_seconds: dict[str, float] = {}
    """The rest of that time, by its cause."""
    counted_until: float | None = None
    """Up to when those seconds are counted, as a Unix time. It is None across a stop that the user asked for."""
    job: JobReference | None = None
    owner: str | None = None
    """Who last submitted the run, as the API server knows them."""
    stored_bytes: int | None = None
    """The size of the run's files when they were last measured."""
    updated: float = 0
    """When the status was last written, in seconds since the Unix epoch."""

    def public_fields(self) -> dict[str, Any]:
        """Returns what `--json` prints, which leaves out the record's own bookkeeping."""
        return self.model_dump(mode="json", exclude={"format", "useful_seconds", "counted_until", "stored_bytes"})

    def ended(self, state: State, reason: str | None, exit_code: int | None) -> Self:
        """Returns the status of this run once nothing trains any more."""
        return self.replace(state=state, reason=reason, exit_code=exit_code, seconds_left=None, nodes=0)
