"""Reads texts with their glosses and poses, from JSON Lines or from parallel files."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from train_entry.data.files import data_files
from train_entry.data.json_lines import read_json_lines
from train_entry.data.rows import Row, folded
from train_entry.data.tables import is_json_lines, with_split
from train_entry.data.text import read_lines
from train_entry.errors import InputError, quoted
from train_entry.storage import Location

MAX_LENGTH = 10_000
"""The most words, glosses or frames in one example. Attention's cost grows with the square of that number."""


@dataclass(frozen=True, slots=True)
class Example:
    """A text with its glosses and its pose, (frames, dim), where the data has them."""

    row: Row
    """The text's row, whose cells are shown beside a prediction."""
    words: list[str]
    glosses: list[str] | None
    pose: np.ndarray | None
    pose_location: str
    """The file and line of the pose, for error messages."""


def check_pose_dim(examples: Iterable[Example], dim: int) -> None:
    """Refuses the first pose whose frames do not have `dim` values."""
    for example in examples:
        if example.pose is not None and example.pose.shape[1] != dim:
            raise InputError(
                f"{example.pose_location}: the frames have {example.pose.shape[1]} values, and should have {dim}."
            )


@dataclass(frozen=True)
class Reader:
    """The reader of one split, with `config` as the experiment's `data` section."""

    config: Any
    wanted: list[str]
    """The fields that the model has a decoder for: gloss, pose or both."""
    labelled: bool
    """Whether every example must have the wanted fields. If not, they are read where they are present."""
    split_column: str | None

    def single(self, path: Location) -> list[Example]:
        """Reads JSON Lines, or plain lines of text when no labels are needed."""
        examples: list[Example] = []
        for file in data_files(path):
            lines = list(read_lines(file, self.config.encoding))
            if is_json_lines(file, next(filter(str.strip, lines), "")):
                required = ["text", *(self.wanted if self.labelled else []), *filter(None, [self.split_column])]
                examples += map(self._from_json, read_json_lines(str(file), lines, required))
            elif self.labelled:
                raise InputError(
                    f"{file} is not JSON Lines. Name parallel files as {{text: ..., gloss: ..., pose: ...}}."
                )
            else:
                examples += self.parallel({"text": file})
        return self._checked(examples, path)

    def parallel(self, paths: Mapping[str, Location | None]) -> list[Example]:
        """Reads one file for each field, in which line n belongs to example n."""
        columns: dict[str, list[tuple[str, int, str]]] = {}
        for field in ("text", *self.wanted):
            if path := paths.get(field):
                columns[field] = [line for file in data_files(path) for line in self._numbered_lines(file)]
            elif self.labelled:
                weight = "translation" if field == "gloss" else "generation"
                raise InputError(
                    f"No {field} file goes with {paths['text']}. Name one, or set model.loss_weights.{weight}: 0."
                )
        shortest, longest = (pick(columns, key=lambda field: len(columns[field])) for pick in (min, max))
        if (count := len(columns[shortest])) < len(columns[longest]):
            file, line, _ = columns[longest][count]
            raise InputError(
                f"{file}:{line}: this line has no partner, because {paths[shortest]} has only {count} lines."
            )
        rows = (dict(zip(columns, lines, strict=True)) for lines in zip(*columns.values(), strict=True))
        if self.labelled:  # otherwise a blank line needs its prediction too, so that the output lines up
            rows = (row for row in rows if any(text.strip() for _, _, text in row.values()))
        return self._checked([self._from_lines(row) for row in rows], paths["text"])

    def _numbered_lines(self, file: Location) -> list[tuple[str, int, str]]:
        lines = list(read_lines(file, self.config.encoding))
        while lines and not lines[-1].strip():
            lines.pop()
        return list(zip(itertools.repeat(str(file)), itertools.count(1), lines, strict=False))

    def _from_lines(self, lines: dict[str, tuple[str, int, str]]) -> Example:
        locations = {field: f"{file}:{number}" for field, (file, number, _) in lines.items()}
        texts = {field: text for field, (_, _, text) in lines.items() if field != "pose"}
        present = [field for field, (_, _, text) in lines.items() if self.labelled or text.strip()]
        glosses = self._glosses(texts["gloss"], locations["gloss"]) if "gloss" in present else None
        pose = self._parse_skeletons(lines["pose"][2], locations["pose"]) if "pose" in present else None
        row = Row(*lines["text"][:2], texts, {})
        return Example(row, self._words(texts["text"], locations["text"]), glosses, pose, locations.get("pose", ""))

    def _from_json(self, row: Row) -> Example:
        row = with_split(row, self.split_column, self.wanted) if self.split_column else row
        location, cells = f"{row.file}:{row.line}", {folded(name): value for name, value in row.cells.items()}
        present = [f for f in self.wanted if (self.labelled and row.is_labelled) or cells.get(f) not in (None, "", [])]
        glosses = self._glosses(cells["gloss"], location) if "gloss" in present else None
        pose = _parse_frames(cells["pose"], location) if "pose" in present else None
        shown = {name: value for name, value in row.cells.items() if folded(name) != "pose"}
        return Example(replace(row, cells=shown), self._words(row["text"], location), glosses, pose, location)

    def _words(self, value: Any, location: str) -> list[str]:
        is_empty = value in (None, []) or (isinstance(value, str) and not value.strip())
        return [] if is_empty and not self.labelled else _tokens(value, "text", location)

    def _glosses(self, value: Any, location: str) -> list[str]:
        ignore = self.config.gloss_ignore
        return [token for token in _tokens(value, "gloss", location) if not (ignore and re.search(ignore, token))]

    def _parse_skeletons(self, line: str, location: str) -> np.ndarray:
        """Returns the pose, (frames, dim), on a line of a .skels file, where a counter follows each frame."""
        dim = self.config.pose_dim
        if dim is None:
            raise InputError(f"{location}: set data.pose_dim to the number of values in a frame, without its counter.")
        try:
            values = np.array(line.split(), dtype=np.float64)
        except ValueError as error:
            raise InputError(f"{location}: expected numbers with spaces between them ({str(error)[:100]}).") from None
        if len(values) % (dim + 1):
            raise InputError(
                f"{location}: {len(values)} numbers are not whole frames of {dim} (data.pose_dim) and a counter."
            )
        frames = values.reshape(-1, dim + 1)
        pose, counter = _checked_frames(frames[:, :-1], location), frames[:, -1]
        if not (counter.min() >= 0 and counter.max() <= 1 and (np.diff(counter) >= 0).all()):
            raise InputError(f"{location}: the number after each frame is no counter from 0 to 1. Check data.pose_dim.")
        return pose

    def _checked(self, examples: list[Example], path: object) -> list[Example]:
        if not examples:
            raise InputError(f"{path} has no examples.")
        dims = (example.pose.shape[1] for example in examples if example.pose is not None)
        check_pose_dim(examples, self.config.pose_dim or next(dims, 0))
        return examples


def _tokens(value: Any, field: str, location: str) -> list[str]:
    if isinstance(value, list) and all(isinstance(token, str) for token in value):
        value = " ".join(value)
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{location}: the {field} must be one or more words, not {quoted(value)}.")
    if len(tokens := value.split()) > MAX_LENGTH:
        raise InputError(f"{location}: the {field} is over the limit of {MAX_LENGTH:,} words.")
    return tokens


def _parse_frames(value: Any, location: str) -> np.ndarray:
    if not (isinstance(value, list) and value and all(isinstance(frame, list) and frame for frame in value)):
        raise InputError(f"{location}: the pose must be a list of frames, each a list of numbers, not {quoted(value)}.")
    for number, frame in enumerate(value, start=1):
        if len(frame) != len(value[0]):
            raise InputError(f"{location}: frame {number} has {len(frame)} values, and frame 1 has {len(value[0])}.")
        if not all(type(each) in (int, float) and abs(each) < 1e300 for each in frame):
            raise InputError(f"{location}: frame {number} has a value that is not a finite number.")
    return _checked_frames(np.array(value, dtype=np.float64), location)


def _checked_frames(frames: np.ndarray, location: str) -> np.ndarray:
    if not 0 < len(frames) <= MAX_LENGTH:
        raise InputError(f"{location}: the pose has {len(frames):,} frames, and must have 1 to {MAX_LENGTH:,}.")
    if len(bad := np.flatnonzero(~(np.abs(frames) < np.finfo(np.float32).max).all(1))):
        raise InputError(f"{location}: frame {bad[0] + 1} has a value that is not a finite number.")
    return frames.astype(np.float32)
