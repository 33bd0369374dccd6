"""Who wrote the run, attempt by attempt. The newest attempt is the only writer.

An attempt's id is its number and a random token, and every file that it stores carries that id. So an old pod
that wakes up can add files but not replace a newer attempt's, and readers prefer the higher number.
"""

import re
import secrets
import socket
import time
from typing import Any, Self

from train_entry.errors import Refused, Superseded
from train_entry.runs.outcome import Outcome
from train_entry.runs.status import JobReference, Status
from train_entry.storage import Location
from train_entry.storage.records import Record, Value

ATTEMPT_ID = r"\d{5,}-[0-9a-f]{6}"
CLAIM_SECONDS = 60


def attempt_number(name: str) -> int:
    """Of an attempt's id, or of a file name that starts with one."""
    return int(name.split("-")[0])


class Owner(Value):
    """A cluster job, or else a process on some host."""

    job: JobReference | None = None
    host: str
    pid: int
    started: float

    @classmethod
    def this_process(cls, job: JobReference | None = None) -> Self:
        import psutil

        process = psutil.Process()
        return cls(job=job, host=socket.gethostname(), pid=process.pid, started=process.create_time())

    def __str__(self) -> str:
        return f"the job {self.job}" if self.job else f"process {self.pid} on {self.host}"

    def same_as(self, other: Self) -> bool:
        return self.job == other.job if self.job else self == other

    def is_dead(self) -> bool:
        """True only when this host can tell."""
        import psutil

        if self.job or self.host != socket.gethostname():
            return False
        try:
            process = psutil.Process(self.pid)
            return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - self.started) > 2
        except psutil.NoSuchProcess:
            return True


class Attempt(Record):
    """The claim on the run, refreshed with the status while the attempt lives."""

    format: int = 1
    id: str
    owner: Owner
    status: Status
    nodes: int = 1
    experiment: str = ""
    """A digest, by which a pod tells its own job's attempts from those of an earlier job with the same name."""
    checkpoint_step: int = 0
    """The newest checkpoint when the attempt began."""
    failures: int = 0
    """Attempts in a row before this one that crashed without a new checkpoint."""

    @property
    def number(self) -> int:
        return attempt_number(self.id)

    @property
    def is_open(self) -> bool:
        return self.status.state in ("pending", "running")

    @property
    def is_live(self) -> bool:
        return self.is_open and time.time() - self.status.updated < CLAIM_SECONDS and not self.owner.is_dead()


class Start(Record):
    """That a node takes part in an attempt."""

    format: int = 1
    born: float = 0
    """When its supervisor started. Of two pods with one node's number, the younger has replaced the older."""


class Reset(Record):
    """What the launcher did between attempts."""

    format: int = 1
    after: int = 0
    """Attempts up to this number count as no failures, and `status` replaces theirs."""
    floor: int = 0
    """Attempts up to this number belong to an overwritten run."""
    status: Status | None = None
    experiment: dict[str, Any] | None = None
    """What was submitted. `experiment.yaml` follows only once a pod has admitted it."""
    rewinding_to: int | None = None
    """The step of `--from-step`, until all that came after it is removed."""


class Attempts:
    """The `attempts/` folder."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def ids(self) -> list[str]:
        """Oldest first."""
        found = [
            name.removesuffix(".json") for name in self.folder.names() if re.fullmatch(rf"{ATTEMPT_ID}\.json", name)
        ]
        return sorted(found, key=attempt_number)

    def reset(self) -> Reset:
        return Reset.read(self.folder / "reset.json") or Reset()

    def write_reset(self, reset: Reset) -> None:
        reset.write(self.folder / "reset.json")

    def last_number(self) -> int:
        return max([self.reset().after, *map(attempt_number, self.ids())])

    def newest(self) -> Attempt | None:
        """The newest attempt since the launcher last reset the run."""
        ids = self.ids()
        if not ids or attempt_number(ids[-1]) <= self.reset().after:
            return None
        return Attempt.read(self.folder / f"{ids[-1]}.json")

    def check_free_for(self, owner: Owner) -> None:
        held = self.newest()
        if held and held.is_live and not held.owner.same_as(owner):
            raise Refused(
                f"{self.folder.parent} is being written by {held.owner}. Stop that first, or choose another output. "
                f"If it is dead, its claim expires {CLAIM_SECONDS} s after its last sign of life."
            )

    def claim(self, attempt: Attempt) -> Attempt:
        """Stores `attempt` under the next number, or raises `Refused` if another writer has the run."""
        number = self.last_number() + 1
        self.check_free_for(attempt.owner)
        status = attempt.status.replace(attempts=number - self.reset().floor, updated=time.time())
        attempt = attempt.replace(id=f"{number:05d}-{secrets.token_hex(3)}", status=status)
        self.write(attempt)
        # Not every store can create a file exclusively. Of two that race, at least the later sees the other.
        if any(attempt_number(other) >= number and other != attempt.id for other in self.ids()):
            (self.folder / f"{attempt.id}.json").remove()
            raise Refused(f"Another run began to write {self.folder.parent} at the same moment. Start only one.")
        return attempt

    def write(self, attempt: Attempt) -> None:
        attempt.write(self.folder / f"{attempt.id}.json")

    def check_current(self, attempt_id: str) -> None:
        """Raises `Superseded` if this attempt may write no more."""
        number, ids = attempt_number(attempt_id), self.ids()
        if self.reset().after >= number or any(attempt_number(other) > number for other in ids):
            raise Superseded(f"A newer attempt has taken over {self.folder.parent}, so this one stops.")
        if attempt_id not in ids:
            raise Superseded(f"The output {self.folder.parent} was removed during the run, so the run stops.")

    def record_start(self, attempt_id: str, node: int, start: Start) -> None:
        start.write(self.folder / attempt_id / f"{node}.start.json")

    def start(self, attempt_id: str, node: int) -> Start:
        return Start.read(self.folder / attempt_id / f"{node}.start.json") or Start()

    def record_outcome(self, attempt_id: str, node: int, outcome: Outcome) -> None:
        outcome.write(self.folder / attempt_id / f"{node}.end.json")

    def nodes(self, attempt_id: str) -> tuple[set[int], set[int]]:
        """The nodes that recorded a start, and those that recorded an outcome."""
        marks = [re.fullmatch(r"(\d+)\.(start|end)\.json", name) for name in (self.folder / attempt_id).names()]
        started, ended = ({int(mark[1]) for mark in marks if mark and mark[2] == kind} for kind in ("start", "end"))
        return started, ended

    def outcome(self, attempt_id: str, node: int) -> Outcome:
        """Of a node that recorded one."""
        read = Outcome.read(self.folder / attempt_id / f"{node}.end.json")
        return read or Outcome(ending="crashed", reason="its record is damaged")

    def outcomes(self, attempt_id: str) -> dict[int, Outcome]:
        return {node: self.outcome(attempt_id, node) for node in sorted(self.nodes(attempt_id)[1])}
