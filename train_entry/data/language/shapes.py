"""Tells from a table's columns which shape of language-model data it holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator

from train_entry.data.language.feedback import pairs_refusal
from train_entry.data.tables.rows import ColumnName, TableData, find_columns, normalized_name
from train_entry.errors import InputError, listed

Kind = Literal["text", "messages", "pair", "alpaca"]

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("input", "output"))
_OPTIONAL_COLUMNS = ("input", "system", "history", "tools", "functions", "chat_template_kwargs", "image", "images")
USUAL_COLUMNS = ("text", *_CHAT_COLUMNS, "prompt", "completion", "instruction", "input", "output")


class LanguageData(TableData):
    """The keys that name a table's columns, where they are not the usual ones."""

    text: ColumnName | None = None
    prompt: ColumnName | None = None
    completion: ColumnName | None = None
    messages: ColumnName | None = None

    @model_validator(mode="after")
    def _names_one_shape(self) -> Self:
        self.at_most_one("text", "messages", "prompt")
        self.at_most_one("text", "messages", "completion")
        return self

    @property
    def named_columns(self) -> list[str]:
        return [name for name in (self.text, self.messages, self.prompt, self.completion) if name is not None]


@dataclass(frozen=True)
class Shape:
    """What a table holds, and under which of its own column names."""

    kind: Kind
    column: str
    """The column of the text, the messages, the prompt or the instruction."""
    answer: str | None
    optional: dict[str, str]
    """The table's name for each further column that has a meaning, such as `tools`."""


def shape_of(columns: Sequence[str], config: LanguageData, labelled: bool, place: str) -> Shape:
    """Returns the shape that the keys name, or else the only one that the columns have.

    Unless `labelled`, the answer may be missing, and a table without the named columns may have the usual ones.
    """
    present = set(map(normalized_name, columns))

    def own_name(name: str) -> str:
        return find_columns([name], columns, place, " data.text, data.prompt and the like name others.")[name]

    found = _named_shape(config, present)
    has_answers = present & {"text", *_CHAT_COLUMNS, *(answer for _, answer in _PAIRS)}
    if labelled and not (found or has_answers) and (refusal := pairs_refusal(columns)):
        raise InputError(f"{place}: {refusal}")
    if found is None or not (labelled or normalized_name(found[1]) in present):
        found = _usual_shape(present, columns, place)
    kind, column, answer = found
    if kind == "pair" and normalized_name(column) == "instruction":
        kind = "alpaca"
    if answer is not None and normalized_name(answer) not in present:
        if labelled and config.completion is None:
            raise InputError(
                f"{place}: there is a column {column}, but none named {answer}. Name the column of the answers in "
                f"data.completion. The columns are: {listed(columns, 30)}."
            )
        answer = answer if labelled else None
    optional = {name: own_name(name) for name in _OPTIONAL_COLUMNS if normalized_name(name) in present}
    return Shape(kind, own_name(column), answer and own_name(answer), optional)


def _named_shape(config: LanguageData, present: set[str]) -> tuple[Kind, str, str | None] | None:
    if config.text is not None:
        return "text", config.text, None
    if config.messages is not None:
        return "messages", config.messages, None
    if config.prompt is None and config.completion is None:
        return None
    prompt = config.prompt or next((prompt for prompt, _ in _PAIRS if prompt in present), "prompt")
    return "pair", prompt, config.completion or dict(_PAIRS).get(normalized_name(prompt), "completion")


def _usual_shape(present: set[str], columns: Sequence[str], place: str) -> tuple[Kind, str, str | None]:
    pairs = [pair for pair in _PAIRS if pair[0] in present and not (pair[0] == "input" and "instruction" in present)]
    found: list[tuple[Kind, str, str | None]] = [("messages", name, None) for name in _CHAT_COLUMNS if name in present]
    found += [("pair", prompt, answer) for prompt, answer in pairs if answer in present]
    # Many data sets repeat a chat's first question as `prompt`, and Alpaca repeats the whole row as `text`.
    found = found or [("pair", prompt, answer) for prompt, answer in pairs]
    if "text" in present and not {"instruction", "output"} <= present:
        found.append(("text", "text", None))
    if len(found) == 1:
        return found[0]
    if not found:
        raise InputError(
            f"{place}: no column has a usual name, such as text, messages, prompt or instruction. Name yours in "
            f"data.text, in data.messages, or in data.prompt and data.completion. The columns are: "
            f"{listed(columns, 30)}."
        )
    keys = (f"data.{'prompt' if kind == 'pair' else kind}: {column}" for kind, column, _ in found)
    raise InputError(f"{place}: the columns can be read in more than one way. Set {', or '.join(keys)}.")
