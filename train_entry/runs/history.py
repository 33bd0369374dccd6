"""Stores the metrics of every step and validation as JSON Lines, in many files since object stores cannot append."""

import json
import re
from typing import Any

from train_entry.console import log
from train_entry.runs.attempts import ATTEMPT_ID, attempt_number
from train_entry.storage import Location

MetricRow = dict[str, Any]

ROWS_PER_PIECE = 2000
PIECE = re.compile(rf"(?P<attempt>{ATTEMPT_ID})-after-(?P<after>\d+)-(?P<index>\d+)\.jsonl")
"""The name of one file of the history: its attempt, the step that the attempt resumed after, and its index."""


def json_line(row: MetricRow) -> str:
    """Returns the row as one line of JSON. NaN and infinity, which JSON lacks, become null."""
    try:
        return json.dumps(row, allow_nan=False, default=str) + "\n"
    except ValueError:
        return json.dumps(json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)) + "\n"


class HistoryWriter:
    """The writer of one attempt's rows. It writes the last piece again until that is full."""

    def __init__(self, folder: Location, attempt_id: str, after_step: int) -> None:
        self._prefix = folder / f"{attempt_id}-after-{after_step:08d}"
        self._index = 0
        self._lines: list[str] = []

    def store(self, rows: list[MetricRow]) -> None:
        self._lines += map(json_line, rows)
        self._prefix.suffixed(f"-{self._index:06d}.jsonl").write("".join(self._lines))
        if len(self._lines) >= ROWS_PER_PIECE:
            self._index, self._lines = self._index + 1, []


def read_history(folder: Location, floor: int = 0) -> list[MetricRow]:
    """Returns one row for each step and validation, from the attempts with numbers above `floor`.

    An attempt's rows replace what earlier attempts did after the step that it resumed.
    """
    pieces = [piece for name in folder.names() if (piece := PIECE.fullmatch(name)) and attempt_number(name) > floor]
    rows: dict[tuple[int, str], MetricRow] = {}
    current = None
    for piece in sorted(pieces, key=lambda piece: (attempt_number(piece[0]), piece[0])):
        if piece["attempt"] != current:
            current, after = piece["attempt"], int(piece["after"])
            rows = {key: row for key, row in rows.items() if key[0] <= after}
        rows |= {(row["step"], row["split"]): row for row in _read_piece(folder / piece[0])}
    return [rows[key] for key in sorted(rows)]


def cut_history(folder: Location, step: int) -> None:
    """Removes the rows after `step`."""
    for name in filter(PIECE.fullmatch, folder.names()):
        rows = _read_piece(folder / name)
        if any(row["step"] > step for row in rows):
            (folder / name).write("".join(json_line(row) for row in rows if row["step"] <= step))


def _read_piece(piece: Location) -> list[MetricRow]:
    rows = []
    for number, line in enumerate((piece.read_if_present() or b"").splitlines(), start=1):
        try:
            row = json.loads(line)
            rows.append({"step": int(row["step"]), "split": str(row["split"])} | row)
        except (ValueError, KeyError, TypeError):
            log.warning("%s:%d is damaged, and is left out.", piece, number)
    return rows
