"""Streams sources with their targets, from tables, `translation` dicts or parallel files."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from train_entry.data.files import data_files, detect_format
from train_entry.data.reading import leave_out, warn, without_notes
from train_entry.data.tables.cells import text_of
from train_entry.data.tables.reader import read_rows, read_table
from train_entry.data.tables.rows import Request, Row, TableData, normalized_name
from train_entry.data.text import extension, first_lines, read_lines
from train_entry.errors import InputError, listed, quoted
from train_entry.storage import Location

_TRANSLATION = "translation"


@dataclass(slots=True)
class Example:
    """A source, with its target if it was read with labels, and the row that it came from."""

    row: Row
    source: str
    target: str | None
    prefix: str | None = None
    """The `prefix` of the keys that it was read with. Without one, it gets that of the run."""


def parallel_examples(
    source: Location, target: Location | None, encoding: str | None, labelled: bool
) -> Iterator[Example]:
    """Yields an example for each line. Where the paths match several files, those are paired in their order."""
    sources = data_files(source)
    if target is None:
        if labelled:
            raise InputError(f"No target file goes with {source}. Name both, as {{source: ..., target: ...}}.")
        lines = (_of_line(file, *line) for file in sources for line in enumerate(read_lines(file, encoding), 1))
        yield from _checked(lines, source)
        return
    if len(targets := data_files(target)) != len(sources):
        raise InputError(
            f"{source} matches {len(sources)} files, and {target} matches {len(targets)}. "
            "Give each source file one target file."
        )
    pairs = (_paired_lines(*files, encoding, labelled) for files in zip(sources, targets, strict=True))
    yield from _checked(itertools.chain.from_iterable(pairs), source)


def single_examples(path: Location, config: TableData, source: str, target: str, labelled: bool) -> Iterator[Example]:
    """Yields the examples of a table whose columns, or languages, are `source` and `target`.

    Without labels, the file may also be plain lines.
    """
    first = data_files(path)[0]
    is_text = detect_format(first, config.encoding) == "text"
    if is_text and not labelled and not _is_table(path, first, config, source):
        yield from parallel_examples(path, None, config.encoding, labelled)
    elif not is_text and _holds_translations(first, config, source):
        rows = read_table(path, config, [_TRANSLATION], [], labelled)
        yield from _checked((_of_translation(row, source, target, labelled) for row in rows), path)
    else:
        rows = read_table(path, config, [source], [target], labelled)
        examples = (
            Example(row, text_of(row, source), text_of(row, target) if row.is_labelled else None) for row in rows
        )
        yield from _checked(examples, path)


def _checked(examples: Iterator[Example], path: Location) -> Iterator[Example]:
    """Leaves out the pairs that have an empty side. An example without a label stays, so that predictions line up."""
    kept, dropped, first_dropped = 0, 0, ""
    for example in examples:
        if example.target is None or (example.source and example.target):
            kept += 1
            yield example
            continue
        leave_out(example.row.file, example.row.line, f"Its {'target' if example.source else 'source'} is empty.")
        if example.source or example.target:
            dropped, first_dropped = dropped + 1, first_dropped or f"{example.row.file}:{example.row.line}"
    if not kept:
        raise InputError(f"{path} has no examples." + (" Each pair has an empty side." if dropped else ""))
    if dropped:
        warn(f"{first_dropped}: {dropped:,} pairs have an empty source or target, and are left out.")


def _paired_lines(source: Location, target: Location, encoding: str | None, labelled: bool) -> Iterator[Example]:
    """Yields the lines of two files in pairs. Only blank lines may follow the end of the shorter file."""
    paired = 0
    lines = itertools.zip_longest(read_lines(source, encoding), read_lines(target, encoding))
    for number, (source_text, target_text) in enumerate(lines, 1):
        if source_text is not None and target_text is not None:
            paired = number
            row = Row(str(source), number, {"source": source_text, "target": target_text}, {}, labelled)
            yield Example(row, source_text.strip(), target_text.strip() if labelled else None)
        elif (source_text or target_text or "").strip():
            longer, shorter = (target, source) if source_text is None else (source, target)
            raise InputError(
                f"{longer}:{number}: this line has no partner, because {shorter} has only {paired:,} lines. "
                "Give both files one line for each example."
            )


def _of_line(file: Location, number: int, text: str) -> Example:
    return Example(Row(str(file), number, {"source": text}, {}, is_labelled=False), text.strip(), None)


def _is_table(path: Location, file: Location, config: TableData, source: str) -> bool:
    """Tells a table from plain lines: by its name, by its use in training, or by its first line."""
    if extension(file) in ("csv", "tsv") or path in (config.train, config.val):
        return True
    line = "".join(first_lines(file, config.encoding, 1))
    if not config.header:
        return (config.separator or "\t") in line
    cells = re.split(re.escape(config.separator) if config.separator else r"[\t,;|]", line)
    return len(cells) > 1 and normalized_name(source) in (normalized_name(cell.strip('" ')) for cell in cells)


def _holds_translations(file: Location, config: TableData, source: str) -> bool:
    """Tells whether the first row has a `translation` dict, and no column of the source's name."""
    kind = detect_format(file, config.encoding)
    if kind == "xlsx":
        return False
    row = next(without_notes(read_rows(file, kind, Request(config, [], every_row=True))), None)
    cells = {normalized_name(name): cell for name, cell in row.cells.items()} if row else {}
    return isinstance(cells.get(_TRANSLATION), dict) and normalized_name(source) not in cells


def _of_translation(row: Row, source: str, target: str, labelled: bool) -> Example:
    texts = row[_TRANSLATION]
    if not isinstance(texts, dict):
        raise row.error(f"{_TRANSLATION} must hold a text for each language, not {quoted(texts)}.")
    # Shared tasks often withhold the targets of their test rows.
    row.is_labelled = labelled and (row.split != "test" or bool(texts.get(target)))
    for language in [source, target] if row.is_labelled else [source]:
        if language not in texts:
            raise row.error(
                f"{_TRANSLATION} has no language {quoted(language)}. "
                f"Name the direction: set data.source and data.target to two of {listed(texts, 30)}."
            )
    inner = replace(row, cells=texts, names={source: source, target: target})
    return Example(row, text_of(inner, source), text_of(inner, target) if row.is_labelled else None)
