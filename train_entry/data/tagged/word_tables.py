"""Reads sentences from a table with one word a row, in which a column tells the sentences apart."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from train_entry.data.files import Format
from train_entry.data.reading import inform, refuse_or_warn
from train_entry.data.tables.cells import as_label
from train_entry.data.tables.reader import assign_split, possible_headings, read_rows
from train_entry.data.tables.rows import Request, Row, normalized_name
from train_entry.data.tagged.sentences import (
    MAX_SENTENCE_WORDS,
    TAG_HEADINGS,
    WORD_HEADINGS,
    Sentence,
    TaggedData,
    check_column,
    check_length,
    missing_tag,
    sentence_at,
)
from train_entry.errors import InputError, listed, quoted
from train_entry.storage import Location

_SENTENCE_HEADING = re.compile(r"sent(ence)? ?(#|id|idx|index|no\.?|nr|num|number)?")
# Parts of speech often stand beside the tags that a corpus was made for.
_HEADINGS_OF_A_TASK = set(map(normalized_name, TAG_HEADINGS)) - {"upos", "pos"}


@dataclass(frozen=True)
class WordColumns:
    """The names of the columns that a table of words is read by."""

    sentence: str
    word: str
    tag: str | None


def find_word_columns(file: Location, kind: Format, config: TaggedData, labelled: bool) -> WordColumns | None:
    """Returns the columns of a table with one word a row, or None if the file is not one."""
    if config.sentence is None and kind not in ("text", "xlsx"):
        return None
    if config.sentence is not None and kind in ("json array", "json lines"):
        return WordColumns(config.sentence, config.tokens, config.tags if labelled else None)
    candidates = possible_headings(file, kind, config)
    for names in candidates:
        if config.sentence is not None:
            sentence = _first_of(names, [config.sentence]) if len(names) > 1 else None
        elif _first_of(names, [config.tokens, *WORD_HEADINGS]) and (len(names) > 2 or not labelled):
            sentence = next((name for name in names if _SENTENCE_HEADING.fullmatch(normalized_name(name))), None)
        else:
            sentence = None
        if sentence is not None:
            return _columns(file, names, sentence, config, labelled)
    if kind == "xlsx" or (kind == "text" and labelled and config.sentence is not None):
        headings = max(candidates[:4], key=len) if candidates else []
        problem = f"there is no column {quoted(config.sentence)}" if config.sentence else "no column numbers sentences"
        raise InputError(
            f"{file}: {problem}. Write one word a row, and name the column that tells the sentences apart in "
            f"data.sentence. The columns are: {listed(headings, 30)}. "
            'If the file has no header, set data.header: false and give that column by number, from "0".'
        )
    return None


def _first_of(names: Sequence[str], choices: Sequence[str]) -> str | None:
    """Returns the table's name for the first of the `choices` that it has."""
    own_names = {normalized_name(name): name for name in names}
    return next((own_names[choice] for choice in map(normalized_name, choices) if choice in own_names), None)


def _columns(file: Location, names: list[str], sentence: str, config: TaggedData, labelled: bool) -> WordColumns:
    def choose(number_key: str, name_key: str, usual: Sequence[str], place: int) -> str:
        number, name = getattr(config, number_key), getattr(config, name_key)
        if number is not None:
            return names[check_column(str(file), number_key, number, len(names))]
        if name != name_key:  # the user gave it, so the table's reader complains if it is missing
            return str(name)
        others = [each for each in names if each != sentence]
        if found := _first_of(others, usual) or (others and not config.header and others[place]):
            return found
        raise InputError(f"{file}: which column has the {name_key}? Set data.{name_key} to one of: {listed(others)}.")

    word = choose("token_column", "tokens", WORD_HEADINGS, 0)
    tag = choose("tag_column", "tags", TAG_HEADINGS, -1) if labelled else None
    rivals = [name for name in names if normalized_name(name) in _HEADINGS_OF_A_TASK]
    is_chosen_by_key = config.tag_column is not None or config.tags != "tags"
    if tag and len(rivals) > 1 and not is_chosen_by_key and normalized_name(tag) != "tags":
        refuse_or_warn(
            f"{file}: the columns {listed(map(quoted, rivals))} may each hold the tags. Choose one in data.tags."
        )
    if len({sentence, word, tag}) < 3:
        raise InputError(f"{file}: data.sentence, data.token_column and data.tag_column must be three columns.")
    if config.sentence is None:
        tags = f" and the tags from {quoted(tag)} (data.tags)" if tag else ""
        inform(
            f"{file}: the sentences are told apart by {quoted(sentence)} (data.sentence), "
            f"and the words are read from {quoted(word)} (data.tokens){tags}."
        )
    return WordColumns(sentence, word, tag)


def read_word_table(
    file: Location, kind: Format, columns: WordColumns, config: TaggedData, split_column: str | None
) -> Iterator[Sentence]:
    """Streams the sentences. One ends where the sentence cell changes, and an empty cell continues it."""
    tag_columns = [columns.tag] if columns.tag else []
    others = [columns.sentence, split_column] if split_column else [columns.sentence]
    sentence: Sentence | None = None
    current = ""
    for row in read_rows(file, kind, Request(config, [columns.word], tag_columns, others, single_line=True)):
        key = row[columns.sentence]
        key = "" if key is None or key != key else str(key).strip()  # pandas writes NaN for an empty cell
        if sentence is None or (key and key != current):
            if sentence:
                yield sentence
            current, sentence = key, _start_sentence(row, tag_columns, split_column)
        word = row[columns.word]
        if word is None or word == "" or isinstance(word, list | dict):
            raise row.error(f"{columns.word} must be one word, not {quoted(word)}. See data.sentence and data.tokens.")
        sentence.words.append(str(word).strip(" ") or word)
        if sentence.tags is not None:
            if not (tag := as_label(row[tag_columns[0]])):
                raise missing_tag(row.file, row.line)
            sentence.tags.append(tag)
        if len(sentence.words) > MAX_SENTENCE_WORDS:
            check_length(row.file, sentence.row.line, sentence.words)
    if sentence:
        yield sentence


def _start_sentence(row: Row, tag_columns: list[str], split_column: str | None) -> Sentence:
    if split_column:
        assign_split(row, split_column, tag_columns)
    sentence = sentence_at(row.file, row.line, [], [] if tag_columns and row.is_labelled else None)
    sentence.row.split, sentence.row.is_labelled = row.split, row.is_labelled
    return sentence
