"""Streams texts with their glosses and poses, from tables or from parallel files."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from train_entry.data.files import Format, data_files, detect_format
from train_entry.data.tables.reader import assign_split, read_rows
from train_entry.data.tables.rows import Request, Row, TableLayout, normalized_name
from train_entry.data.text import extension, read_lines
from train_entry.errors import InputError, quoted
from train_entry.storage import Location
from train_entry.tasks.text_to_pose.frames import MAX_LENGTH, parse_frames, parse_skeletons
from train_entry.tasks.text_to_pose.pose_files import FilesByName, PoseFileReader, in_line_order, is_pose_file


class _Line(NamedTuple):
    """One line of a parallel file."""

    file: str
    number: int
    text: str

    @property
    def location(self) -> str:
        return f"{self.file}:{self.number}"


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


def check_pose_dim(example: Example, dim: int) -> None:
    """Refuses a pose whose frames do not have `dim` values."""
    if example.pose is not None and (found := example.pose.shape[1]) != dim:
        raise InputError(f"{example.pose_location}: the frames have {found} values, and should have {dim}.")


@dataclass(frozen=True)
class Reader:
    """The reader of one split, with `config` as the experiment's `data` section."""

    config: Any
    wanted: list[str]
    """The fields that the model has a decoder for: gloss, pose or both."""
    labelled: bool
    """Whether every example must have the wanted fields. If not, they are read where they are present."""
    split_column: str | None

    def read(self, path: Location | Mapping[str, Location | None]) -> Iterator[Example]:
        """Yields the examples at one path, or at one path for each field, and checks that all poses are alike."""
        dim, is_empty = self.config.pose_dim, True
        for example in self._parallel(path) if isinstance(path, Mapping) else self._single(path):
            if example.pose is not None:
                dim = dim or example.pose.shape[1]
                check_pose_dim(example, dim)
            is_empty = False
            yield example
        if is_empty:
            raise InputError(f"{path['text'] if isinstance(path, Mapping) else path} has no examples.")

    def _single(self, path: Location) -> Iterator[Example]:
        """Yields the examples of JSON, Parquet or Arrow files, or plain lines of text when no labels are needed."""
        for file in data_files(path):
            if (kind := detect_format(file, self.config.encoding)) != "text":
                yield from (self._from_row(row, parse_frames) for row in self._rows(file, kind))
            elif self.labelled:
                raise InputError(
                    f"{file} is not JSON Lines. Name parallel files as {{text: ..., gloss: ..., pose: ...}}."
                )
            else:
                yield from self.read({"text": file})

    def _parallel(self, paths: Mapping[str, Location | None]) -> Iterator[Example]:
        """Yields the examples of one path for each field, in which line n, or `.pose` file n, belongs to example n.

        Beside `.pose` files, `text` may also be a table whose rows name them.
        """
        text, pose = paths["text"], paths.get("pose")
        assert text
        # The name is enough to tell, so a model without a pose decoder needs none of these files.
        if pose and is_pose_file(pose) and self._is_table(data_files(text)[0]):
            if paths.get("gloss"):
                raise InputError(f"{text} is a table, so the glosses belong in it. Remove the key gloss.")
            yield from self._with_named_poses(text, pose)
        else:
            yield from self._line_by_line({field: path for field, path in paths.items() if path})

    def _is_table(self, file: Location) -> bool:
        return extension(file) in ("csv", "tsv") or detect_format(file, self.config.encoding) != "text"

    def _rows(self, file: Location, kind: Format) -> Iterator[Row]:
        request = Request(
            TableLayout.model_construct(train=self.config.train, encoding=self.config.encoding),
            ["text"],
            self.wanted if self.labelled else [],
            [self.split_column] if self.split_column else [],
            every_row=not self.labelled,
        )
        return read_rows(file, kind, request)

    def _with_named_poses(self, text: Location, pose: Location) -> Iterator[Example]:
        files, reader = FilesByName(pose, data_files(pose) if "pose" in self.wanted else []), PoseFileReader()
        for file in data_files(text):
            for row in self._rows(file, detect_format(file, self.config.encoding)):
                yield self._from_row(row, lambda name, location: reader.read(files.find(name, location)))

    def _line_by_line(self, paths: Mapping[str, Location]) -> Iterator[Example]:
        files = {}
        for field in ("text", *self.wanted):
            if field in paths:
                files[field] = data_files(paths[field])
            elif self.labelled:
                weight = "translation" if field == "gloss" else "generation"
                raise InputError(
                    f"No {field} file goes with {paths['text']}. Name one, or set model.loss_weights.{weight}: 0."
                )
        columns: dict[str, Iterator[Any]] = {field: self._lines(each) for field, each in files.items()}
        if has_pose_files := any(map(is_pose_file, files.get("pose", []))):
            columns["pose"] = iter(in_line_order(paths["pose"], files["pose"], files["text"]))
        reader = PoseFileReader()
        for count, items in enumerate(itertools.zip_longest(*columns.values())):
            row = dict(zip(columns, items, strict=True))
            if ended := next((field for field, item in row.items() if item is None), None):
                extra = next(item for item in items if item is not None)
                place, kind = (extra.location, "line") if isinstance(extra, _Line) else (extra, "file")
                unit = "files" if ended == "pose" and has_pose_files else "lines"
                raise InputError(
                    f"{place}: this {kind} has no partner, because {paths[ended]} has only {count} {unit}."
                )
            if has_pose_files:
                file = row.pop("pose")
                yield replace(self._from_lines(row), pose=reader.read(file), pose_location=str(file))
            # Without labels a blank line needs its prediction too, so that the output lines up.
            elif not self.labelled or any(line.text.strip() for line in items):
                yield self._from_lines(row)

    def _lines(self, files: Iterable[Location]) -> Iterator[_Line]:
        """Yields each file's lines, up to its last one that is not blank."""
        for file in files:
            held: list[str] = []
            for number, text in enumerate(read_lines(file, self.config.encoding), start=1):
                held.append(text)
                if text.strip():
                    yield from (_Line(str(file), *each) for each in enumerate(held, start=number + 1 - len(held)))
                    held.clear()

    def _from_lines(self, lines: dict[str, _Line]) -> Example:
        text, gloss, pose = lines["text"], lines.get("gloss"), lines.get("pose")
        glosses = frames = None
        if gloss and (self.labelled or gloss.text.strip()):
            glosses = self._glosses(gloss.text, gloss.location)
        if pose and (self.labelled or pose.text.strip()):
            frames = parse_skeletons(pose.text, self.config.pose_dim, pose.location)
        row = Row(text.file, text.number, {field: line.text for field, line in lines.items() if field != "pose"}, {})
        return Example(row, self._words(text.text, text.location), glosses, frames, pose.location if pose else "")

    def _from_row(self, row: Row, pose_of: Callable[[Any, str], np.ndarray]) -> Example:
        row = assign_split(row, self.split_column, self.wanted) if self.split_column else row
        location, cells = f"{row.file}:{row.line}", {normalized_name(name): value for name, value in row.cells.items()}
        needs_all = self.labelled and row.is_labelled
        present = [field for field in self.wanted if needs_all or cells.get(field) not in (None, "", [])]
        glosses = self._glosses(cells["gloss"], location) if "gloss" in present else None
        pose = pose_of(cells["pose"], location) if "pose" in present else None
        shown = {name: value for name, value in row.cells.items() if normalized_name(name) != "pose"}
        return Example(replace(row, cells=shown), self._words(row["text"], location), glosses, pose, location)

    def _words(self, value: Any, location: str) -> list[str]:
        is_empty = value in (None, []) or (isinstance(value, str) and not value.strip())
        return [] if is_empty and not self.labelled else _tokens(value, "text", location)

    def _glosses(self, value: Any, location: str) -> list[str]:
        ignore = self.config.gloss_ignore
        return [token for token in _tokens(value, "gloss", location) if not (ignore and re.search(ignore, token))]


def _tokens(value: Any, field: str, location: str) -> list[str]:
    if isinstance(value, list) and all(isinstance(token, str) for token in value):
        value = " ".join(value)
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{location}: the {field} must be one or more words, not {quoted(value)}.")
    if len(tokens := value.split()) > MAX_LENGTH:
        raise InputError(f"{location}: the {field} is over the limit of {MAX_LENGTH:,} words.")
    return tokens
