"""The folder beside a prediction's output, which keeps the finished parts until all are there."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from train_entry.errors import Refused, StorageError
from train_entry.storage import Location
from train_entry.storage.records import Record, digest

_PARTS_AT_LEAST = 64
_MOST_PARTS = 100_000
_ROWS_IN_A_PART = (64, 4096)
_OWN_FILE = re.compile(r"(plan\.json|part-[0-9a-f]{16}-\d{6}\.jsonl)(\.\w+\.tmp)?|(cache|model|inputs|code|pip)/.*")


class Plan(Record):
    """The record of what is being predicted. It is removed once the output is whole."""

    format: int = 1
    work: str
    """A digest of the model, the data and the keys, which the parts have in their names."""
    rows: int
    rows_in_a_part: int

    @classmethod
    def of(cls, identity: Any, rows: int) -> "Plan":
        """The parts' borders depend on the rows alone, so that any number of processes can go on with them."""
        fewest, most = _ROWS_IN_A_PART
        size = max(fewest, min(most, rows // _PARTS_AT_LEAST), math.ceil(rows / _MOST_PARTS))
        return cls(
            work=digest(json.dumps([identity, rows], sort_keys=True).encode())[:16], rows=rows, rows_in_a_part=size
        )

    @property
    def count(self) -> int:
        return math.ceil(self.rows / self.rows_in_a_part)

    def rows_of(self, number: int) -> range:
        return range(self.rows)[number * self.rows_in_a_part : (number + 1) * self.rows_in_a_part]


@dataclass(frozen=True)
class Parts:
    """The unfinished work of one output. Each part is written whole or not at all."""

    output: Location

    @property
    def folder(self) -> Location:
        return self.output.suffixed(".parts")

    def plan(self) -> Plan | None:
        return Plan.read(self.folder / "plan.json")

    def check_can_begin(self, plan: Plan, overwrite: bool) -> None:
        """Refuses to replace a finished output, the parts of another prediction, or files that are not podtrain's."""
        if self.output.kind() == "directory":
            raise Refused(f"--output: {self.output} is a folder. Name a file.")
        stored = self.plan()
        names = [] if stored else self.folder.names()
        if foreign := [name for name in names if not (_OWN_FILE.fullmatch(name) or _OWN_FILE.fullmatch(f"{name}/"))]:
            raise Refused(
                f"--output: {self.folder} is needed for the parts, and holds {foreign[0]}. Choose another name."
            )
        if stored not in (None, plan) and not overwrite:
            raise Refused(
                f"{self.folder} holds the parts of a prediction with another model, other data or other keys. "
                "Choose another --output, or start again with --overwrite."
            )
        if stored is None and self.output.exists() and not overwrite:
            raise Refused(f"--output: {self.output} exists. Choose another name, or replace it with --overwrite.")

    def begin(self, plan: Plan) -> None:
        """Keeps what was finished under this very plan, and removes all else."""
        if self.plan() != plan:
            self.remove()
            plan.write(self.folder / "plan.json")

    def missing(self, plan: Plan) -> list[int]:
        """Returns the numbers of the parts that are not there yet."""
        present = set(self.folder.names())
        return [number for number in range(plan.count) if self.file(plan, number).name not in present]

    def file(self, plan: Plan, number: int) -> Location:
        return self.folder / f"part-{plan.work}-{number:06d}.jsonl"

    def contents(self, plan: Plan) -> Iterator[bytes]:
        """Yields each part's lines, in order."""
        for number in range(plan.count):
            file = self.file(plan, number)
            content = file.read_if_present() or b""
            if content.count(b"\n") != len(plan.rows_of(number)):
                file.remove()
                raise StorageError(f"{file} was damaged, and is removed. The same command predicts it again.")
            yield content

    def remove(self) -> None:
        """Removes the plan first, so that a process which starts meanwhile knows that nothing is left to do."""
        (self.folder / "plan.json").remove()
        names = sorted(filter(_OWN_FILE.fullmatch, self.folder.walk()))
        for name in names:
            (self.folder / name).remove()
        folders = {name[:at] for name in names for at, character in enumerate(name) if character == "/"}
        for name in sorted(folders, reverse=True):
            (self.folder / name).remove_if_empty()
        self.folder.remove_if_empty()
