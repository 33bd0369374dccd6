"""Stores the metrics of every step and validation as JSON Lines, in many files since object stores cannot append."""

import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from train_entry.console import log
from train_entry.runs.attempts import ATTEMPT_ID, attempt_number
from train_entry.storage import Location
from train_entry.storage.records import Record

MetricRow = dict[str, Any]

ROWS_PER_PIECE = 2000
PIECE = re.compile(rf"(?P<attempt>{ATTEMPT_ID})-after-(?P<after>\d+)-(?P<index>\d+)\.jsonl")
"""The name of one file of the history: its attempt, the step that the attempt resumed after, and its index."""

_STRICT_JSON = json.JSONEncoder(allow_nan=False, default=str)


def json_line(row: MetricRow) -> str:
    """Returns the row as one line of JSON. NaN and infinity, which JSON lacks, become null."""
    try:
        return _STRICT_JSON.encode(row) + "\n"
    except ValueError:
        return json.dumps(json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)) + "\n"


@dataclass
class Backlog:
    """The part of a state's history that may not be stored yet. Every rank keeps it, since any may be the next to lead.

    The rows up to the step `after` are stored, by the attempt with the number `parent` or by those before it.
    """

    parent: int = 0
    after: int = 0
    rows: list[MetricRow] = field(default_factory=list)
    confirmed: list[int] = field(default_factory=list)
    """The attempt and the step of the last `confirm`."""

    def confirm(self, attempt: int, step: int) -> None:
        """Notes that the rows up to `step` are stored. They are dropped at the next call, since trackers lag behind."""
        if [attempt, step] != self.confirmed:
            if self.confirmed:
                self.parent, self.after = self.confirmed
                self.rows = [row for row in self.rows if row["step"] >= self.after]
            self.confirmed = [attempt, step]


class Lineage(Record):
    """The record of an attempt's parent, if that is not the attempt just before it, whose rows then do not count."""

    format: int = 1
    parent: int


@dataclass(frozen=True)
class AttemptHistory:
    """What one attempt has stored: its rows, which follow the step `after` of the attempt `parent`."""

    parent: int
    after: int
    rows: Iterable[MetricRow]


class HistoryWriter:
    """The writer of one attempt's rows. It writes the last piece again until that is full."""

    def __init__(self, folder: Location, attempt_id: str, after_step: int) -> None:
        self._lineage_file = _lineage_file(folder, attempt_id)
        self._number = attempt_number(attempt_id)
        self._after_step = after_step
        self._prefix = folder / f"{attempt_id}-after-{after_step:08d}"
        self._index = 0
        self._lines: list[str] = []

    def begin(self, parent: int, rows: Iterable[MetricRow]) -> None:
        """Stores the first rows, and which attempt has those before them."""
        if self._after_step and parent != self._number - 1:
            Lineage(parent=parent).write(self._lineage_file)
        self.store(rows)

    def store(self, rows: Iterable[MetricRow]) -> None:
        """Stores more rows. It writes a file even for none, since its name says where this attempt resumed."""
        for row in rows:
            if len(self._lines) == ROWS_PER_PIECE:
                self._write_piece()
                self._index, self._lines = self._index + 1, []
            self._lines.append(json_line(row))
        self._write_piece()

    def _write_piece(self) -> None:
        self._prefix.suffixed(f"-{self._index:06d}.jsonl").write("".join(self._lines))


def read_history(folder: Location, floor: int) -> Iterator[MetricRow]:
    """Yields one row for each step and validation, from the attempts above `floor`. It holds one piece at a time."""
    pieces: dict[int, list[re.Match[str]]] = {}
    for name in folder.names():
        if (piece := PIECE.fullmatch(name)) and attempt_number(name) > floor:
            pieces.setdefault(attempt_number(name), []).append(piece)

    def read(number: int) -> AttemptHistory:
        first = pieces[number][0]
        lineage = Lineage.read(_lineage_file(folder, first["attempt"]))
        rows = (row for piece in pieces[number] for row in _read_piece(folder / piece[0]))
        return AttemptHistory(lineage.parent if lineage else number - 1, int(first["after"]), rows)

    return kept_rows(pieces.keys(), read)


def kept_rows(attempts: Iterable[int], read: Callable[[int], AttemptHistory]) -> Iterator[MetricRow]:
    """Yields the newest attempt's rows, after those of its parent up to the step where it went on, and so on back."""
    lineage: list[Iterator[MetricRow]] = []
    parent = last_step = math.inf
    for number in sorted(attempts, reverse=True):
        if number <= parent and last_step > 0:
            history = read(number)
            lineage.append(rows_up_to(last_step, history.rows))
            parent, last_step = history.parent, min(last_step, history.after)
    # Two attempts may both have rows of the step at which one took over, and the later one's count.
    for _, rows in itertools.groupby(itertools.chain(*reversed(lineage)), lambda row: row["step"]):
        by_split = {row["split"]: row for row in rows}
        yield from (by_split[split] for split in sorted(by_split))


def rows_up_to(step: float, rows: Iterable[MetricRow]) -> Iterator[MetricRow]:
    """Yields the rows up to `step`, and reads no further. They must be in the order of their steps."""
    return itertools.takewhile(lambda row: row["step"] <= step, rows)


def _lineage_file(folder: Location, attempt_id: str) -> Location:
    return folder.parent / "attempts" / attempt_id / "lineage.json"


def cut_history(folder: Location, step: int) -> None:
    """Removes the rows after `step`."""
    for name in filter(PIECE.fullmatch, folder.names()):
        rows = list(_read_piece(folder / name))
        if any(row["step"] > step for row in rows):
            (folder / name).write("".join(json_line(row) for row in rows if row["step"] <= step))


def _read_piece(piece: Location) -> Iterator[MetricRow]:
    for number, line in enumerate(io.BytesIO(piece.read_if_present() or b""), start=1):
        try:
            row = from_json(line)
            yield {"step": int(row["step"]), "split": str(row["split"])} | row
        except (ValueError, KeyError, TypeError):
            log.warning("%s:%d is damaged, and is left out.", piece, number)
