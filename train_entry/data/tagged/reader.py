"""Reads tagged sentences from CoNLL columns, CoNLL-U, lists of words, or tables with one word a row."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from train_entry.data.files import Format, data_files, detect_format
from train_entry.data.labels.keys import lacks_class_label
from train_entry.data.reading import inform, leave_out, refuse_or_warn, warn
from train_entry.data.tables.cells import as_label
from train_entry.data.tables.reader import assign_split, read_rows
from train_entry.data.tables.rows import Request, Row, Tally
from train_entry.data.tagged.conll import read_columns
from train_entry.data.tagged.conllu import is_conllu, read_conllu
from train_entry.data.tagged.plain_texts import has_column_of_texts, read_column_of_texts
from train_entry.data.tagged.sentences import Sentence, TaggedData
from train_entry.data.tagged.word_tables import find_word_columns, read_word_table
from train_entry.data.text import first_lines
from train_entry.errors import InputError, quoted
from train_entry.storage import Location

_LOOK_AHEAD_LINES = 3000
_SAMPLE_WORDS = 1000
_LONG_SENTENCE = 100
_KNOWN_TAGS = 10_000
_LANGUAGE_PREFIX = re.compile(r"[a-z]{2,3}(-[a-z]+)*:(?=.)")


def read_sentences(path: Location, config: TaggedData, labelled: bool) -> Iterator[Sentence]:
    """Streams the sentences of every file that `path` names, in order. Each file's format is detected."""
    split_column = config.split_column_for(path, labelled)
    prefix = re.compile(config.word_prefix) if config.word_prefix else None
    sentence = None
    for file in data_files(path):
        sample: list[str] = []
        count, untagged = 0, Tally()
        for sentence in _read_file(file, config, labelled, split_column):
            if sentence.tags and lacks_class_label(sentence.tags):
                if sentence.row.split != "test":
                    untagged.add(sentence.row.file, sentence.row.line)
                    leave_out(sentence.row.file, sentence.row.line, "It lacks tags (-1 in a ClassLabel column).")
                    continue
                sentence.tags, sentence.row.is_labelled = None, False
            if prefix and sentence.text is None:
                sentence.words[:] = map(_without_prefix, sentence.words, itertools.repeat(prefix))
            if len(sample) < _SAMPLE_WORDS and sentence.text is None:
                sample += sentence.words[:_SAMPLE_WORDS]
            count += 1
            yield sentence
        if untagged.count:
            inform(
                f"{untagged.count:,} sentences lack tags (-1 in a ClassLabel column), and are left out; "
                f"the first is {file}:{untagged.line}."
            )
        _report_odd_words(file, sample, count, config)
    if sentence is None:
        raise InputError(f"{path} has no sentences.")


def _read_file(file: Location, config: TaggedData, labelled: bool, split_column: str | None) -> Iterator[Sentence]:
    kind = detect_format(file, config.encoding)
    opening = first_lines(file, config.encoding, _LOOK_AHEAD_LINES) if kind == "text" else []
    if kind == "text" and config.sentence is None and is_conllu(file, opening):
        return read_conllu(file, config, labelled)
    if not labelled and config.sentence is None and has_column_of_texts(file, kind, config):
        return read_column_of_texts(file, kind, config)
    if columns := find_word_columns(file, kind, config, labelled):
        return read_word_table(file, kind, columns, config, split_column)
    if kind != "text":
        return _read_lists(file, kind, config, labelled, split_column)
    if is_conllu(file, opening):
        return read_conllu(file, config, labelled)
    return read_columns(file, opening, config, labelled)


def _read_lists(
    file: Location, kind: Format, config: TaggedData, labelled: bool, split_column: str | None
) -> Iterator[Sentence]:
    """Streams the sentences of a table whose every row has a list of words and a list of tags."""
    tag_columns = [config.tags] if labelled else []
    request = Request(config, [config.tokens], tag_columns, [split_column] if split_column else [])
    known: dict[Any, str] = {}
    for row in read_rows(file, kind, request):
        if split_column:
            assign_split(row, split_column, tag_columns)
        words = row[config.tokens]
        if not isinstance(words, list) or (labelled and not words) or not {str}.issuperset(map(type, words)):
            advice = " If each row is one word, set data.sentence." if isinstance(words, str) else ""
            raise row.error(f"{config.tokens} must be a list of one or more strings, not {quoted(words)}.{advice}")
        if not (labelled and row.is_labelled):
            yield Sentence(row, words, None)
            continue
        tags = _tags(row, config.tags, known)
        if len(tags) != len(words):
            raise row.error(
                f"there are {len(words)} {config.tokens} and {len(tags)} {config.tags}. Give each word one tag."
            )
        yield Sentence(row, words, tags)


def _tags(row: Row, column: str, known: dict[Any, str]) -> list[str]:
    """Returns a row's tags as labels. `known` remembers their spellings, since a file has few and repeats them."""
    values = row[column]
    # True equals 1 as a key, so only lists of strings and integers are looked up.
    is_plain = isinstance(values, list) and {str, int}.issuperset(map(type, values))
    tags: list[Any] = list(map(known.get, values)) if is_plain else []
    if tags and all(tags):
        return tags
    tags = [as_label(value) or "" for value in values] if isinstance(values, list) else [""]
    if not all(tags):
        raise row.error(f"{column} must be a list of strings or integers, not {quoted(values)}.")
    if is_plain and len(known) < _KNOWN_TAGS:
        known.update(zip(values, tags, strict=True))
    return tags


def _without_prefix(word: str, prefix: re.Pattern[str]) -> str:
    found = prefix.match(word)
    return (word[found.end() :] or word) if found else word


def _report_odd_words(file: Location, sample: list[str], sentences: int, config: TaggedData) -> None:
    if sentences == 1 and len(sample) > _LONG_SENTENCE:
        warn(
            f"{file} is read as one sentence. Put a blank line after each sentence, "
            "or name the column that tells them apart in data.sentence."
        )
    if len(sample) < 2:
        return
    if all(map(str.isdecimal, sample)):
        warn(f"{file}: the words are all numbers. If they are in another column, set data.token_column or data.tokens.")
    prefixes = [found[0] for word in sample if (found := _LANGUAGE_PREFIX.match(word))]
    if config.word_prefix is None and len(prefixes) >= 0.9 * len(sample):
        pattern = prefixes[0] if len(set(prefixes)) == 1 else "[a-z-]+:"
        refuse_or_warn(
            f"{file}: the words start with a language code, as {quoted(sample[0])} does. "
            f'To drop it, set data.word_prefix: "{pattern}"; to keep it, "".'
        )
