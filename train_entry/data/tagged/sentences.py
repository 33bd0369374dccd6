"""The tagged sentence, and the keys that say where a file has its words and tags."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field, model_validator

from train_entry.config.section import check_regex
from train_entry.data.tables.rows import ColumnName, Row, TableLayout
from train_entry.errors import InputError

MAX_SENTENCE_WORDS = 1_000_000

WORD_HEADINGS = ("tokens", "token", "words", "word", "form")
TAG_HEADINGS = ("tags", "tag", "labels", "label", "ner_tags", "ner", "upos", "pos")
"""The usual headings of a column of tags. Where a table has several, the earliest here is read."""


class TaggedData(TableLayout):
    """The keys that say where a file has its words and tags."""

    token_column: int | None = None
    """The column of the words, counted from 0. The default is the first, or FORM in CoNLL-U."""
    tag_column: int | None = None
    """The column of the tags. The default is the last, or UPOS in CoNLL-U."""
    tokens: str = "tokens"
    """The field or heading of the words, in a file that names its columns."""
    tags: str = "tags"
    sentence: str | None = None
    """The column that tells the sentences apart, in a table with one word a row."""
    word_prefix: str | None = None
    """A regex for what is dropped from the start of each word, such as `en:`."""
    text: ColumnName = "text"
    """The column of a table whose texts are to be tagged, and are not split into words."""
    word_pattern: Annotated[str, Field(min_length=1)] | None = None
    """A regex that finds the words of such a text. The default parts punctuation from words."""

    @model_validator(mode="after")
    def _has_valid_regexes(self) -> Self:
        check_regex("word_prefix", self.word_prefix or "")
        check_regex("word_pattern", self.word_pattern or "")
        return self


@dataclass(slots=True)
class Sentence:
    """A sentence's words, with one tag for each if it is labelled. `row` gives its place in the file."""

    row: Row
    words: list[str]
    tags: list[str] | None
    text: str | None = None
    """The plain text that the words were found in, if the file has no words of its own."""
    offsets: list[tuple[int, int]] | None = None
    """Where each word starts and ends in `text`."""


def sentence_at(file: str, line: int, words: list[str], tags: list[str] | None) -> Sentence:
    """Returns the sentence that starts on this line of a file that has no record for it."""
    return Sentence(Row(file, line, {"tokens": words}, {}), words, tags)


def check_length(file: str, line: int, words: Sequence[str]) -> None:
    """Raises `InputError` if the sentence that starts on this line has over `MAX_SENTENCE_WORDS`."""
    if len(words) > MAX_SENTENCE_WORDS:
        raise InputError(
            f"{file}:{line}: the sentence is over the limit of {MAX_SENTENCE_WORDS:,} words. Put a blank line after "
            "each sentence, or name the column that tells them apart in data.sentence."
        )


def check_column(place: str, key: str, column: int, width: int) -> int:
    """Returns the column that `data.<key>` gives, counted from 0, if a row of this width has it."""
    if not -width <= column < width:
        raise InputError(f"{place}: there is no column {column} (data.{key}); the row has {width}, counted from 0.")
    return column % width


def missing_tag(file: str, line: int) -> InputError:
    """Returns the error for a word whose tag is empty."""
    return InputError(f"{file}:{line}: the word has no tag. Give it one, or set data.tag_column.")
