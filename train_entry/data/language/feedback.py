"""Recognizes data of preferences, whose bad answers a decoder would learn to write just like the good ones."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from train_entry.data.tables.cells import as_label
from train_entry.data.tables.rows import Row, normalized_name

_PAIRS = (("chosen", "rejected"), ("preferred output", "non preferred output"))
_VERDICTS = ("label", "kto_tag")
_SPELLINGS = {"true": "1", "+1": "1", "false": "0", "none": "", "null": "", "nan": ""}
_GOOD = "1"


def pairs_refusal(columns: Sequence[str]) -> str | None:
    """Returns why a table is refused, if it has a better and a worse answer for each prompt."""
    names = {normalized_name(name): name for name in columns}
    for better, worse in _PAIRS:
        if better in names and worse in names:
            return (
                f"this is a file of preference pairs ({names[better]} and {names[worse]}), and causal_lm learns from "
                f"one answer to each prompt. To train on the better ones alone, set data.completion: {names[better]}, "
                f"or name that column in data.messages or data.text if it has the prompts too."
            )
    return None


@dataclass
class _Labelled:
    """The rows that have one label."""

    first: Row
    answer: Any
    """The answer of the first row."""
    has_one_answer: bool = True
    prompts: "array[int]" = field(default_factory=lambda: array("q"))
    """The hash of each row's prompt."""


class FeedbackFinder:
    """Tells whether a file's labels mark good and bad answers, as in the data for KTO, or are classes."""

    def __init__(self) -> None:
        self._column = ""
        self._by_label: dict[str, _Labelled] = {}
        self._has_other_labels = False

    def add(self, row: Row, prompt: Any, answer: Any) -> None:
        column = next((name for name in row.cells if name.lower() in _VERDICTS), None)
        if column is None or self._has_other_labels:
            return
        written = as_label(row.cells[column])
        label = None if written is None else _SPELLINGS.get(written.lower(), written)
        if label in (_GOOD, "0", "-1"):
            self._column = column
            rows = self._by_label.setdefault(label, _Labelled(row, answer))
            rows.has_one_answer &= answer == rows.answer
            rows.prompts.append(hash(repr(prompt)))
        elif label != "":
            self._has_other_labels = True

    def refusal(self) -> str | None:
        """Returns why the file is refused, once all its rows are added."""
        bad = [rows for label, rows in self._by_label.items() if label != _GOOD]
        if self._has_other_labels or len(bad) != 1 or _is_a_class(bad[0], self._by_label.get(_GOOD)):
            return None
        return (
            f"{bad[0].first.file}:{bad[0].first.line}: the column {self._column} marks good and bad answers, and "
            "causal_lm would learn to write both. Remove the rows with bad answers, or the column if it means "
            "something else."
        )


def _is_a_class(bad: _Labelled, good: _Labelled | None) -> bool:
    """Tells whether the rows that may be bad ones all have one answer, and mostly other prompts than the good ones."""
    # A single row has one answer whatever its label means.
    is_repeated = any(rows and rows.has_one_answer and len(rows.prompts) > 1 for rows in (bad, good))
    if not (bad.has_one_answer and is_repeated):
        return False
    prompts = set(bad.prompts)
    return 2 * len(prompts.intersection(good.prompts if good else ())) <= len(prompts)
