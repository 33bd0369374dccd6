"""Reads a decoder's examples: documents, prompts with their completions, and chats."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from train_entry.data.files import Format, data_files, detect_format
from train_entry.data.language.chats import (
    Chat,
    ChatKind,
    Turn,
    is_absent,
    parsed,
    read_tools,
    read_turns,
    without_nulls,
)
from train_entry.data.language.documents import BLANK_DOCUMENT, is_named_a_table
from train_entry.data.language.feedback import FeedbackFinder, pairs_refusal
from train_entry.data.language.shapes import USUAL_COLUMNS, LanguageData, Shape, shape_of
from train_entry.data.reading import leave_out, refuse_or_warn, refuse_or_warn_once, without_notes
from train_entry.data.tables.json_rows import first_item, read_message_lists
from train_entry.data.tables.reader import assign_split, possible_headings, read_rows
from train_entry.data.tables.rows import Request, Row, Tally, normalized_name
from train_entry.data.text import read_lines, read_text
from train_entry.errors import InputError, quoted
from train_entry.storage import Location

T = TypeVar("T")

_MESSAGES_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(slots=True)
class Document:
    """Raw text, all of which is trained on."""

    row: Row
    text: str


Example = Document | Chat


def read_examples(path: Location, config: LanguageData, labelled: bool) -> Iterator[Example]:
    """Streams the examples of every file that `path` names.

    Unless `labelled`, a row needs no answer, raw text is a prompt, and empty rows keep their places.
    """
    split_column = config.split_column_for(path, labelled)
    for file in data_files(path):
        kind = detect_format(file, config.encoding)
        request = _request(file, kind, config, labelled, split_column)
        if request is None:
            yield from _of_lines(file, config, labelled)
            continue
        if kind == "json array" and _has_bare_messages(file, config):
            rows = read_message_lists(str(file), read_text(file, config.encoding), request.columns)
        else:
            rows = read_rows(file, kind, request)
        yield from _of_rows(rows, config, labelled, split_column, has_filler_nulls=kind in ("parquet", "arrow"))


def given_chat(row: Row, messages: Any) -> Chat:
    """Returns the chat of a list of messages that is to be answered."""
    return _checked(Chat(row, read_turns(row, "the messages", messages)))


def _request(
    file: Location, kind: Format, config: LanguageData, labelled: bool, split_column: str | None
) -> Request | None:
    """Returns what to ask of a table's reader, or None if the file is plain lines."""
    request = Request(config, [], others=[split_column] if split_column else [], every_row=not labelled)
    if kind not in ("text", "xlsx"):
        return request
    named = config.named_columns
    is_surely_a_table = kind == "xlsx" or is_named_a_table(file, config)
    if not is_surely_a_table and not (named and config.text is None):
        return None
    # These readers find the header, the sheet and the separator by the columns that are asked for.
    candidates = [set(map(normalized_name, names)) for names in possible_headings(file, kind, config)]
    for sought in (named, USUAL_COLUMNS if is_surely_a_table else ()):
        matches = ([name for name in sought if normalized_name(name) in names] for names in candidates)
        if wanted := max(matches, key=len, default=None):
            inputs = [name for name in wanted if name != "input"]  # which is often empty in Alpaca's files
            return dataclasses.replace(request, inputs=inputs or wanted)
    return request if is_surely_a_table or labelled else None


def _has_bare_messages(file: Location, config: LanguageData) -> bool:
    """Tells whether a file's arrays hold messages, and not the rows of a table."""
    first = first_item(str(file), without_notes(read_text(file, config.encoding, quiet=True)))
    keys = set(first) if isinstance(first, dict) else set()
    return ({"role", "content"} <= keys or {"from", "value"} <= keys) and not keys & set(config.named_columns)


def _of_lines(file: Location, config: LanguageData, labelled: bool) -> Iterator[Example]:
    name, names, blank = str(file), {"text": "text"}, 0
    for number, line in enumerate(read_lines(file, config.encoding), start=1):
        if not (text := line.strip()):
            blank += 1
        elif labelled:
            yield Document(Row(name, number, {"text": text}, names), text)
        else:
            for at, prompt in enumerate([*[""] * blank, text], start=number - blank):
                yield Chat.of_prompt(Row(name, at, {"text": prompt}, names, is_labelled=False), prompt)
            blank = 0


def _of_rows(
    rows: Iterator[Row], config: LanguageData, labelled: bool, split_column: str | None, has_filler_nulls: bool
) -> Iterator[Example]:
    empty = Tally()
    checks = _MeaningChecks(config)
    groups = itertools.groupby(rows, lambda row: list(row.cells))
    for columns, alike in groups:
        first = next(alike)
        if not labelled and {"role", "content"} <= set(columns):  # each row is a message of one chat
            all_rows = [first, *alike, *(row for _, later in groups for row in later)]
            messages = [without_nulls(row.cells) for row in all_rows]
            yield given_chat(Row(first.file, first.line, {"messages": messages}, {}, is_labelled=False), messages)
            return
        shape = shape_of(columns, config, labelled, f"{first.file}:{first.line}")
        for row in itertools.chain([first], alike):
            if split_column:
                assign_split(row, split_column, ())
            # Shared tasks often withhold the answers of their test rows.
            row.is_labelled = labelled and row.split != "test"
            example = _example(row, without_nulls(row.cells) if has_filler_nulls else row.cells, shape)
            if example is None:
                leave_out(row.file, row.line, BLANK_DOCUMENT)
                continue
            answer = _answer(example)
            if row.split == "test":
                row.is_labelled = answer is not None
            checks.check(example, shape)
            if row.is_labelled and answer == "":
                empty.add(row.file, row.line)
            yield example
    checks.end_file()
    empty.warn("have an empty answer, and teach the model to say nothing.")


class _MeaningChecks:
    """Refuses a file whose rows would teach the wrong thing: preferences, or Alpaca's rows that lack an instruction."""

    def __init__(self, config: LanguageData) -> None:
        self._has_named_columns = bool(config.named_columns)
        self._feedback = FeedbackFinder()
        self._first_rows: dict[str, Row] = {}

    def check(self, example: Example, shape: Shape) -> None:
        row = example.row
        if shape.kind == "alpaca" or (shape.kind == "pair" and normalized_name(shape.column) == "input"):
            self._first_rows.setdefault(shape.kind, row)
        if len(self._first_rows) > 1:
            self._report(
                self._first_rows["pair"],
                f"the row has no instruction, and the one on line {self._first_rows['alpaca'].line} has, so they "
                'would be written in different ways. Give it one, which may be "", or remove the row.',
            )
        if not row.is_labelled:
            return
        lacks_answer = isinstance(example, Document) or example.turns[-1].role == "user"
        if lacks_answer and not self._has_named_columns:
            self._report(row, pairs_refusal(list(row.cells)))
        if isinstance(example, Chat):
            self._feedback.add(row, example.messages[: example.answer_index], _answer(example))

    def end_file(self) -> None:
        if refusal := self._feedback.refusal():
            refuse_or_warn(refusal)

    def _report(self, row: Row, problem: str | None) -> None:
        if problem:
            refuse_or_warn_once(f"{row.file}: {problem}", f"{row.file}:{row.line}: {problem}")


def _answer(example: Example) -> Any:
    """Returns what the example's last answer holds, or None if it has no answer."""
    if isinstance(example, Document):
        return example.text
    if (index := example.answer_index) is None:
        return None
    message = example.turns[index].message
    return message["content"] or message.get("tool_calls") or ""


def _example(row: Row, cells: dict[str, Any], shape: Shape) -> Example | None:
    """Returns a row's example, or None for a blank document."""
    value = cells.get(shape.column)
    if shape.kind == "text":
        text = "" if is_absent(value) else _text(row, shape.column, value).strip()
        if row.is_labelled or row.split:
            return Document(row, text) if text else None
        return Chat.of_prompt(row, text)

    optional = {name: cells[own] for name, own in shape.optional.items() if not is_absent(cells.get(own))}
    if optional.get("image") or optional.get("images") not in (None, [], "[]"):
        raise row.error("the row has an image, and only text can be read. Remove the row, or the column.")
    answer = cells.get(shape.answer) if shape.answer else None
    has_answer = row.is_labelled or not is_absent(answer)
    is_plain = shape.kind == "pair" and not (_holds_messages(value) or isinstance(answer, list))
    system, tools, params = _settings(row, optional, is_plain)
    kind: ChatKind = "alpaca" if shape.kind == "alpaca" else "messages"
    if is_plain:
        kind = "prompt"
    if shape.kind == "messages":
        turns = read_turns(row, shape.column, value)
        if row.is_labelled and not any(turn.is_trained for turn in turns) and (refusal := pairs_refusal(list(cells))):
            raise row.error(refusal)
    elif kind == "messages":  # a prompt and a completion, of which one at least is a list
        turns = [Turn(turn.message) for turn in _turns_or_text(row, shape.column, value, "user")]
        turns += _turns_or_text(row, str(shape.answer), answer, "assistant") if has_answer else []
    else:
        turns = _questions(row, shape.column, value, {} if is_plain else optional)
        turns += [Turn.of("assistant", _text(row, str(shape.answer), answer))] if has_answer else []
    return _checked(Chat(row, _with_system(row, turns, system), tools, params, kind))


def _settings(
    row: Row, optional: dict[str, Any], is_plain: bool
) -> tuple[str | None, list[dict[str, Any]] | None, dict[str, Any]]:
    """Returns a row's system prompt, tools and template variables.

    Beside a plain prompt, a column of such a name may hold something else, and `functions` may beside any row.
    """

    def read(column: str, reader: Callable[[Row, str, Any], T]) -> T | None:
        try:
            return reader(row, column, optional[column]) if column in optional else None
        except InputError as error:
            if not (is_plain or column == "functions"):
                raise
            refuse_or_warn_once(
                column, f"{error} As it stands, the cell is ignored. If {column} is something else, rename it."
            )
            return None

    tools = read("tools", read_tools) or read("functions", read_tools)
    return read("system", _text), tools, read("chat_template_kwargs", _object) or {}


def _object(row: Row, name: str, value: Any) -> dict[str, Any]:
    if not isinstance(found := parsed(row, name, value), dict):
        raise row.error(f"{name} must be an object, not {quoted(found)}.")
    return found


def _text(row: Row, name: str, value: Any) -> str:
    if is_absent(value) and (value == "" or not row.is_labelled):
        return ""
    if is_absent(value) or not isinstance(value, str | int | float):
        raise row.error(f"{name} must be text, not {'null' if value is None else quoted(value)}.")
    return str(value)


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_MESSAGES_IN_A_CELL.match(value)))


def _turns_or_text(row: Row, column: str, value: Any, role: str) -> list[Turn]:
    return read_turns(row, column, value) if _holds_messages(value) else [Turn.of(role, _text(row, column, value))]


def _questions(row: Row, column: str, prompt: Any, optional: dict[str, Any]) -> list[Turn]:
    """Returns the turns before the answer: Alpaca's `history`, and the prompt with Alpaca's `input`."""
    history = parsed(row, "history", optional.get("history", []))
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise row.error(f"history must be a list of [question, answer] pairs, not {quoted(history)}.")
    turns = [
        Turn.of(role, _text(row, "history", text))
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    parts = [_text(row, column, prompt), _text(row, "input", optional.get("input", ""))]
    return [*turns, Turn.of("user", "\n".join(filter(None, parts)))]


def _with_system(row: Row, turns: list[Turn], system: str | None) -> list[Turn]:
    if system is None:
        return turns
    turn = Turn.of("system", system)
    if turns[0].role != "system":
        return [turn, *turns]
    if turns[0].message["content"] != turn.message["content"]:
        raise row.error("the column system and the first turn give different system prompts. Keep one of them.")
    return turns


def _checked(chat: Chat) -> Chat:
    if chat.row.is_labelled and not any(turn.is_trained for turn in chat.turns):
        error = chat.row.error("the chat has no assistant turn to train on. Add the answer, or remove the row.")
        if not any(turn.has_loss_off for turn in chat.turns):
            raise error
        refuse_or_warn_once(
            "a chat's loss", f"{error} As it stands, its fields for the loss are ignored, and it is trained on."
        )
        chat.turns = [Turn(turn.message, turn.has_loss_off) for turn in chat.turns]
    if chat.answer_index == 0:
        raise chat.row.error("the chat has nothing before its only answer. Add the question, or remove the row.")
    return chat
