"""Recognizes data of preferences, whose bad answers a decoder would learn to write just like the good ones."""

from collections.abc import Sequence
from typing import Any

from train_entry.data.rows import Row, folded

_PAIRS = (("chosen", "rejected"), ("preferred output", "non preferred output"))
_VERDICTS = ("label", "kto_tag")


def pairs_refusal(columns: Sequence[str]) -> str | None:
    """Returns why a table is refused, if it has a better and a worse answer for each prompt."""
    names = {folded(name): name for name in columns}
    for better, worse in _PAIRS:
        if better in names and worse in names:
            return (
                f"this is a file of preference pairs ({names[better]} and {names[worse]}), and causal_lm learns from "
                f"one answer to each prompt. To train on the better ones alone, set data.completion: {names[better]}, "
                f"or name that column in data.messages or data.text if it has the prompts too."
            )
    return None


class FeedbackFinder:
    """Looks through a file's rows for an answer that is marked as a bad one, as in the data for KTO.

    A label of 0 may be a class instead. It is one as long as its rows have one answer, and other prompts than the rest.
    """

    def __init__(self) -> None:
        self._answers_of_zero: list[Any] = []
        self._previous: tuple[Any, str] | None = None
        self._has_other_labels = False

    def problem(self, row: Row, prompt: Any, answer: Any) -> str | None:
        """Returns why the file is refused, if this row shows that it holds feedback."""
        if (column := next((name for name in row.cells if name.lower() in _VERDICTS), None)) is None:
            return None
        label = str(row.cells[column]).lower()
        previous, self._previous = self._previous, (prompt, label)
        self._has_other_labels |= label not in ("0", "1")
        if label == "0" and not self._answers_of_zero:
            self._answers_of_zero.append(answer)
        has_many_answers = label == "0" and answer not in self._answers_of_zero
        is_judged_twice = previous == (prompt, "1" if label == "0" else "0")
        if label == "false" or ((has_many_answers or is_judged_twice) and not self._has_other_labels):
            return (
                f"the column {column} marks good and bad answers, and causal_lm would learn to write both. "
                "Remove the rows with bad answers, or the column if it means something else."
            )
        return None
