"""Finds the row that `--row` names. It reads the data only as far as that row, and imports no torch."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from train_entry.config.mixture import NO_SOURCE, SPLITS
from train_entry.data.files import data_files, detect_format
from train_entry.data.mixing.streams import naming_source
from train_entry.data.reading import Reading, without_notes
from train_entry.data.splits import is_held_out
from train_entry.data.streams import Source, Stream
from train_entry.data.tables.rows import Row
from train_entry.data.text import read_lines
from train_entry.data.token_files.pairs import Corpus
from train_entry.errors import InputError, listed, quoted, suggestion
from train_entry.storage import Location
from train_entry.tasks.capabilities import StreamsRows
from train_entry.tasks.description import sample_of
from train_entry.tasks.specs import StreamingSpec, TaskSpec
from train_entry.tasks.splits import examples_of

_PLACE = re.compile(r"(?:(?P<name>.+):)?(?P<number>0*[1-9][0-9]{0,17})")


@dataclass(frozen=True)
class FoundRow:
    """What lies at a place in the data: an example, or the reason why there is none."""

    file: str | None
    """None for the examples of a user's task that do not tell their file."""
    line: int
    """The line on which the row starts or, where there are no lines, its number from 1."""
    split: str | None = None
    example: Any = None
    fields: dict[str, Any] = field(default_factory=dict)
    """The example's input and labels, as they were read."""
    left_out: str | None = None
    """Why the row gives no example."""
    notes: list[str] = field(default_factory=list)
    source: str | None = None
    """The one of `data.sources` that has the row."""


def find_row(spec: TaskSpec, place: str) -> FoundRow:
    """Returns the row at `place`, which is a line's number, perhaps after a file's or a split's name and a colon."""
    if not (given := _PLACE.fullmatch(place.strip())):
        raise InputError(f"--row: expected a line's number from 1, as 17, val:17 or FILE:17, not {quoted(place)}.")
    name, number = given["name"] or "train", int(given["number"])
    if not spec.data_keys.named_sources:
        return _find(spec, name, number)
    source, within = _source_named(spec, name)
    with naming_source(source):
        found = _find(spec.of_source(source), within, number)
    return replace(found, source=source or None)


def _source_named(spec: TaskSpec, name: str) -> tuple[str, str]:
    """Returns the source of a mixture that `name` means, and the split or the file within it.

    `name` is a source, a split, whose first source it means, both as in `val/chats`, or a file.
    """
    data, (split, _, source) = spec.data_keys, name.partition("/")
    if split in SPLITS and source in data.named_sources:
        return source, split
    if name in SPLITS:
        return next(iter(data.sources_with(name)), NO_SOURCE), name
    if name in data.named_sources:
        return name, "train"
    specs = {each: spec.of_source(each) for each in (NO_SOURCE, *data.named_sources)}
    found = {
        each: key
        for (each, own), key in itertools.product(specs.items(), SPLITS)
        if any(_is_named(files, name) for files in _files(own, getattr(own.data_keys, key)))
    }
    if not found:
        raise InputError(
            f"--row: the data has no source or file {quoted(name)}. {suggestion(name, data.named_sources)}"
        )
    if len(found) > 1:
        choices = listed(f"{key}/{each}" if each else key for each, key in found.items())
        raise InputError(f"--row: several sources have a file {quoted(name)}. Name one of {choices}.")
    return next(iter(found)), name


def _find(spec: TaskSpec, name: str, number: int) -> FoundRow:
    """Returns the row with this `number` in the split or the file of that `name`."""
    key = name if name in SPLITS else _key_of_file(spec, name)
    path = getattr(spec.data_keys, key)
    makes_its_data = spec.experiment.has_own_task and spec.data_keys.train is None and path is None
    if makes_its_data or not type(spec).splits.__module__.startswith("train_entry."):
        return _by_number(spec, key, number)
    if path is None:
        raise InputError(
            f"--row: the experiment has no data.{key}. A row that is held out of data.train has its line there."
        )
    examples = spec.read(path, key != "test")
    if isinstance(examples, Corpus):
        return _in_token_files(spec, examples, key, name, number)
    if isinstance(spec, StreamingSpec) and isinstance(examples, Stream):
        search = _Search(spec, examples, key, path)
        if search.has_rows():
            return search.row_at(_chosen_file(_files(spec, path), key, name), number)
    return _by_number(spec, key, number)


@dataclass(frozen=True)
class _Search:
    """Looks for a line in the files of the data key `key`, whose value is `path`."""

    spec: StreamingSpec
    stream: Stream
    key: str
    path: Any

    def has_rows(self) -> bool:
        """Tells whether the examples know their file and line, as those of a user's task may not."""
        return not self.spec.experiment.has_own_task or isinstance(next(self._start()[1], [None])[0], Row)

    def row_at(self, file: Location, line: int) -> FoundRow:
        reading, rows = self._start()
        reading.sought = str(file), line
        earlier, later, count, is_one_line = None, None, 0, False
        try:
            for index, (row, example) in enumerate(rows):
                if row.file != str(file):
                    if count:
                        break
                    continue
                count += 1
                # A JSON array may have all its rows on one line. They then go by their numbers, as in Parquet.
                is_one_line = is_one_line or (count == 2 and earlier is not None and earlier[1].line == row.line)
                if (count if is_one_line else row.line) == line:
                    found = self._found(reading, index, row, example)
                    note = f"The rows of this file share their lines, and this is example {count:,}."
                    return replace(found, notes=[note]) if is_one_line else found
                if row.line > line and not is_one_line:
                    later = row
                    break
                earlier = index, row, example
        except InputError:
            if not reading.why_left_out:  # otherwise the mistake lies in a later row
                raise
        if is_one_line:
            raise InputError(f"--row: {file} has only {count:,} examples.")
        if reason := reading.why_left_out or self._why_no_row(file, line, earlier is not None, later):
            return FoundRow(str(file), line, left_out=reason)
        assert earlier
        note = f"No row starts on line {line:,}, and this is the last that starts before it."
        return replace(self._found(reading, *earlier), notes=[note])

    def _start(self) -> tuple[Reading, Iterator[tuple[Any, Any]]]:
        """Starts a pass, which yields each example after its row."""
        reading, examples = self.stream.start()
        if isinstance(self.spec, StreamsRows):
            return reading, reading.run(self.spec.stream_rows(self.path, self.key != "test"))
        return reading, ((getattr(example, "row", None), example) for example in examples)

    def _why_no_row(self, file: Location, line: int, has_earlier: bool, later: Row | None) -> str | None:
        """Returns why no row starts on a line, or None if the line may go on from an earlier row."""
        encoding = self.spec.data_keys.encoding
        if detect_format(file, encoding) in ("parquet", "arrow", "xlsx"):
            if later is None:
                raise InputError(f"--row: {file} ends before row {line:,}.")
            if has_earlier:
                return "The row is empty."
        else:
            lines = itertools.islice(without_notes(read_lines(file, encoding)), line)
            count, text = max(enumerate(lines, start=1), default=(0, ""))
            if count < line:
                raise InputError(f"--row: {file} has only {count:,} lines.")
            if not text.strip():
                return "The line is blank."
        if has_earlier:
            return None
        if later is None:
            return "The file has no examples."
        return f"The line is a header, or the like. The first example starts on line {later.line:,}."

    def _found(self, reading: Reading, index: int, row: Row, example: Any) -> FoundRow:
        split = row.split or self.key
        if split == "train" and self.spec.data_keys.val_fraction is not None:  # which needs the count of all rows
            split = _split_by_fraction(self.spec, len(self.stream), index)
        names = reading.label_names or self.stream.source.label_names
        alone = Stream(Source(lambda: [example], self.spec, label_names=names))
        return FoundRow(row.file, row.line, split, example, sample_of(self.spec, alone)[0])


def _by_number(spec: TaskSpec, split: str, number: int) -> FoundRow:
    """Returns an example of a user's task by its number in its split."""
    examples = examples_of(spec, None, split, labelled=split != "test")
    if number > len(examples):
        raise InputError(f"--row: the {split} data has only {len(examples):,} examples.")
    example = (
        next(itertools.islice(examples, number - 1, None)) if isinstance(examples, Stream) else examples[number - 1]
    )
    return FoundRow(None, number, split, example, sample_of(spec, [example])[0])


def _in_token_files(spec: TaskSpec, corpus: Corpus, key: str, name: str, number: int) -> FoundRow:
    groups = [(file.data, file.index) for file in corpus.files]
    chosen = _chosen_file(groups, key, name)
    place = [group[0] for group in groups].index(chosen)
    if number > (count := len(corpus.files[place])):
        raise InputError(f"--row: {chosen} has only {count:,} sequences.")
    index = sum(map(len, corpus.files[:place])) + number - 1
    is_divided = key == "train" and spec.data_keys.val_fraction is not None
    split = _split_by_fraction(spec, len(corpus), index) if is_divided else key
    return FoundRow(str(chosen), number, split, corpus[index])


def _split_by_fraction(spec: TaskSpec, count: int, index: int) -> str:
    keys = spec.data_keys
    return "val" if is_held_out(count, keys.val_fraction, keys.split_seed)[index] else "train"


def _files(spec: TaskSpec, path: Any) -> list[tuple[Location, ...]]:
    """Returns the files of a data key. Parallel files come together, after the one that their rows are named by."""
    if path is None or not isinstance(spec, StreamingSpec):
        return []
    if isinstance(examples := spec.read(path, False), Corpus):
        return [(file.data, file.index) for file in examples.files]
    return list(zip(*map(data_files, spec.paths_read(path).values()), strict=False))


def _is_named(files: tuple[Location, ...], name: str) -> bool:
    """Tells whether `name` is the path of one of the files, or the end of that."""
    return any(f"/{file}".endswith(f"/{name.removeprefix('./')}") for file in files)


def _key_of_file(spec: TaskSpec, name: str) -> str:
    """Returns the data key that reads the file."""
    files = {key: _files(spec, getattr(spec.data_keys, key)) for key in SPLITS}
    named = {key: tuple(each[0] for each in own if _is_named(each, name)) for key, own in files.items()}
    if len(found := set(filter(None, named.values()))) > 1:
        paths = listed(sorted(str(file) for each in found for file in each))
        raise InputError(f"--row: {quoted(name)} may be any of {paths}. Give more of its path.")
    if not found:
        known = dict.fromkeys(each[0].name for own in files.values() for each in own)
        raise InputError(f"--row: the data has no file {quoted(name)}. Choose from: {listed([*SPLITS, *known], 30)}.")
    return next(key for key in SPLITS if named[key])


def _chosen_file(files: list[Any], key: str, name: str) -> Location:
    """Returns the one of a key's files that `name` means, which may be the key itself."""
    found: list[Location] = [each[0] for each in files if name == key or _is_named(each, name)]
    if len(found) > 1:
        raise InputError(f"--row: data.{key} has {len(found):,} such files. Name one, as --row {found[0]}:1.")
    return found[0]
