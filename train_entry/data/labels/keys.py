"""The keys of `data` that say what the labels in a file mean."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from train_entry.config.loop import FileData
from train_entry.config.section import DataPath, KeyProblem
from train_entry.data.files import data_files
from train_entry.data.labels.label_set import LabelSet
from train_entry.data.reading import declared_labels, inform, leave_out, reads_leniently, without_notes
from train_entry.data.streams import Stream
from train_entry.data.tables.cells import as_label
from train_entry.data.tables.rows import ONE_OR_MORE, Row, Tally
from train_entry.data.text import read_lines
from train_entry.errors import InputError, quoted


class LabelKeys(FileData):
    """The key that names the labels, for every task that has classes or tags."""

    label_names: Annotated[list[str | int], Field(min_length=2)] | DataPath | None = None
    """The labels in the order of their numbers, as a list, or as a file with one on each line or a JSON list."""


class RowLabelKeys(LabelKeys):
    """The further keys of a task whose labels belong to whole rows."""

    unlabelled: Annotated[list[str | int], ONE_OR_MORE] | None = None
    """The values that mark a row as having no label, such as -1. Training and scoring leave such rows out."""
    multi_label: bool = False
    """Whether a row may have any number of labels."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """What stands between the labels in a cell. By default it is a comma, a semicolon or a vertical bar."""

    @model_validator(mode="after")
    def _separates_several(self) -> Self:
        if self.label_separator and not self.multi_label:
            raise KeyProblem("label_separator", "it separates a row's several labels. Set data.multi_label: true.")
        return self


def read_label_names(config: LabelKeys) -> list[str]:
    """Returns the names in `data.label_names`, which must be set."""
    values: Any = config.label_names
    if isinstance(values, DataPath):
        values = _names_in_file(values, config)
    names = [as_label(value) or "" for value in values]
    if "" in names or len(names) < 2:
        raise InputError("data.label_names: it needs two or more names, each a string or an integer, with no gaps.")
    if len(set(names)) < len(names):
        repeated = next(name for index, name in enumerate(names) if name in names[:index])
        raise InputError(f"data.label_names: {quoted(repeated)} is there twice. Give each label its own name.")
    return names


def labels_of_stream(stream: Stream, keys: LabelKeys, columns: list[str], as_written: bool = False) -> LabelSet:
    """Returns the labels in the `columns` of one data key's files, under the names that they or the `keys` give."""
    counts = stream.survey.labels
    if len(columns) > 1:
        names = columns if keys.label_names is None else read_label_names(keys)
        if len(names) != len(columns):
            raise InputError(f"data.label_names: give one name for each of the {len(columns)} columns of labels.")
        return LabelSet.with_stored_names(counts, names)
    if as_written or not counts:
        return LabelSet.as_written(counts)
    if keys.label_names is not None:
        return LabelSet.with_given_names(counts, read_label_names(keys), stream.source.label_names)
    if stream.source.label_names:
        return LabelSet.with_stored_names(counts, stream.source.label_names)
    return LabelSet.with_equal_numbers_merged(counts)


def without_unlabelled(rows: Iterable[Row], columns: Sequence[str], config: FileData) -> Iterator[Row]:
    """Leaves out the rows that `data.unlabelled` marks, and those with -1 in a ClassLabel column.

    A split column's test rows stay, without their labels.
    """
    marks = set(map(as_label, getattr(config, "unlabelled", None) or ()))
    left_out, why = Tally(), "data.unlabelled" if marks else "-1 in a ClassLabel column"
    for row in rows:
        cells = [row[column] for column in columns] if row.is_labelled else []
        if not ((marks and not marks.isdisjoint(map(as_label, cells))) or (cells and lacks_class_label(cells[0]))):
            yield row
        elif row.split == "test":
            yield Row(row.file, row.line, row.cells, row.names, is_labelled=False, split=row.split)
        else:
            left_out.add(row.file, row.line)
            leave_out(row.file, row.line, f"It has no label ({why}).")
    if left_out.count:
        first = f"{left_out.file}:{left_out.line}"
        inform(f"{left_out.count:,} rows have no label ({why}), and are left out; the first is {first}.")


def lacks_class_label(cell: Any) -> bool:
    """Returns whether a cell of the column being read is, or holds, the -1 that a ClassLabel has for no label."""
    names = declared_labels()
    if not names or reads_leniently():
        return False
    values = cell if isinstance(cell, list) else [cell]
    # A text table may hold the names themselves, and one of those may be -1.
    return -1 in values or ("-1" not in names and "-1" in map(as_label, values))


def _names_in_file(path: DataPath, config: FileData) -> list[Any]:
    lines = (line for file in data_files(path) for line in read_lines(file, config.encoding))
    text = "\n".join(without_notes(lines) if config.lenient else lines).strip()
    if not (text.startswith(("[", "{")) and path.name.lower().endswith(".json")):
        return text.split("\n")
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, list):
        raise InputError(f"data.label_names: {path} is not a JSON list. Write the names in order, as a list.")
    return values
