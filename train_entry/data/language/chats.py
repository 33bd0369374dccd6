"""Turns the cells of a chat, in any of the usual spellings, into the messages that chat templates take."""

import ast
import json
import math
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

from train_entry.data.reading import refuse_or_warn_once
from train_entry.data.tables.rows import Row
from train_entry.errors import InputError, quoted, suggestion

Message = dict[str, Any]
ChatKind = Literal["messages", "prompt", "alpaca"]

_ROLES = {
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "developer": "system",
    "ipython": "tool",
    "function": "tool",
    "model": "assistant",
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TRAINING_FLAGS = ("train", "training", "weight", "masked")
_LOSS_FLAGS = ("loss", "loss_scale", "loss_mask", "step_loss_mask")
"""Fields that may also mean something else, such as a measured loss."""
_FLAGS = _TRAINING_FLAGS + _LOSS_FLAGS
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True, slots=True)
class Turn:
    """A message as a template takes it, with `role` and a string as `content`, and whether it is trained on."""

    message: Message
    is_trained: bool = False
    has_loss_off: bool = False
    """Whether only a field such as `loss` keeps it from being trained on."""

    @classmethod
    def of(cls, role: str, content: str) -> "Turn":
        return cls({"role": role, "content": content}, role == "assistant")

    @property
    def role(self) -> str:
        return str(self.message["role"])


@dataclass(slots=True)
class Chat:
    """A conversation, with the row that it was read from. A prompt with its completion is one of two turns."""

    row: Row
    turns: list[Turn]
    tools: list[dict[str, Any]] | None = None
    template_params: dict[str, Any] = field(default_factory=dict)
    kind: ChatKind = "messages"
    """What the row holds. Only messages always go through the chat template."""

    @classmethod
    def of_prompt(cls, row: Row, prompt: str) -> "Chat":
        return cls(row, [Turn.of("user", prompt)], kind="prompt")

    @property
    def messages(self) -> list[Message]:
        return [turn.message for turn in self.turns]

    @property
    def answer_index(self) -> int | None:
        """The index of the turn that generation stands in for: the last that is trained, or else the assistant's last.

        It is None if the chat still waits for its answer.
        """
        if not self.row.is_labelled and self.turns[-1].role != "assistant":
            return None
        answers = [(turn.is_trained, index) for index, turn in enumerate(self.turns) if turn.role == "assistant"]
        return max(answers)[1] if answers else None


def is_absent(value: Any) -> bool:
    """Tells whether a cell is empty, in any of the ways in which the formats say that."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def without_nulls(value: Any) -> Any:
    """Returns a value without the null fields with which Parquet and Arrow give all objects the same keys."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def parsed(row: Row, name: str, value: Any) -> Any:
    """Returns the value that a string holds as JSON, or as pandas writes a list. Other values are returned as such."""
    if not isinstance(value, str):
        return value
    try:
        result = _literal(value)
        json.dumps(result, ensure_ascii=False).encode()  # which fails on half of a character, and on a Python set
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise row.error(f"{name} is not valid JSON: {quoted(value)}. Mend it, or remove the row.") from None
    return result


def read_turns(row: Row, column: str, value: Any) -> list[Turn]:
    """Returns the turns of a list of messages, which have `role` and `content`, or `from` and `value`."""
    messages = parsed(row, column, value) if not is_absent(value) else []
    if not isinstance(messages, list) or not messages:
        raise row.error(f"{column} must be a list of messages, each with a role and content, not {quoted(value)}.")
    turns = [_turn(row, f"turn {number} of {column}", each) for number, each in enumerate(messages, start=1)]
    # Most templates take one system prompt.
    if len(turns) > 1 and turns[0].role == turns[1].role == "system" and "developer" in map(_role_name, messages[:2]):
        turns[:2] = [Turn.of("system", "\n\n".join(turn.message["content"] for turn in turns[:2]))]
    return turns


def read_tools(row: Row, column: str, value: Any) -> list[dict[str, Any]] | None:
    """Returns the descriptions of the tools, each with `type` and, for a function, `function`."""
    tools = None if is_absent(value) else parsed(row, column, value)
    if not tools:
        return None
    tools = [parsed(row, "a tool", tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise row.error(f"{column} must be a list of objects, not {quoted(value)}.")
    return [_tool(row, tool) for tool in tools]


def _role_name(message: dict[str, Any]) -> str:
    return str(message.get("role") or message.get("from")).strip().lower()


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        with warnings.catch_warnings(action="ignore"):  # they are about escapes in Python's source
            return ast.literal_eval(text.strip())


def _tool(row: Row, tool: dict[str, Any]) -> dict[str, Any]:
    if "function" not in tool and "name" not in tool:
        return tool
    wrapper = tool if "function" in tool else {"type": "function"}
    function = parsed(row, "a tool's function", tool.get("function", tool))
    if not isinstance(function, dict):
        raise row.error(f"a tool's function must be an object with a name, not {quoted(function)}.")
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": parsed(row, "a tool's parameters", function["parameters"])}
    return wrapper | {"function": function}


def _turn(row: Row, place: str, given: Any) -> Turn:
    if not isinstance(given, dict):
        raise row.error(f"{place} must be an object with a role and content, not {quoted(given)}.")
    fields = {key: value for key, value in given.items() if value is not None}
    written_role = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    if written_role is None:
        raise row.error(f'{place} has no role. Give it "role" and "content", or "from" and "value".')
    name = _role_name(given)
    if name not in _ROLES:
        raise row.error(f"{place} has the unknown role {quoted(written_role)}. {suggestion(name, _ROLES)}")
    role = _ROLES[name]

    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if name == "function_call":
        calls, content = content, None
    calls = _tool_calls(row, place, calls) if calls else []
    reasoning = next(filter(None, [fields.pop(key, None) for key in _REASONING_FIELDS]), None)
    if (calls or reasoning) and role != "assistant":
        raise row.error(f"{place} has tool calls or reasoning, which only an assistant's turn can have.")
    if reasoning and not isinstance(reasoning, str):
        raise row.error(f"the reasoning in {place} must be text, not {quoted(reasoning)}.")
    if content is None and not (calls or reasoning):
        raise row.error(f"{place} has no content. Give it some, or remove it.")

    text, parts = _text(row, place, role, "" if content is None else content)
    is_trained = is_otherwise_trained = _is_trained(row, place, role, fields, parts, _TRAINING_FLAGS)
    try:
        is_trained = _is_trained(row, place, role, fields, parts, _FLAGS)
    except InputError as error:
        refuse_or_warn_once("a turn's loss", f"{error} As it stands, the turn's fields for the loss are ignored.")
    message = {"role": role, "content": text} | {key: fields[key] for key in fields if key not in _FLAGS}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return Turn(message, is_trained, is_otherwise_trained and not is_trained)


def _text(row: Row, place: str, role: str, content: Any) -> tuple[str, list[dict[str, Any]]]:
    """Returns a turn's content as one text, and the parts that it came in."""
    if isinstance(content, str):
        return content, []
    are_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and not (are_parts and content):
        return json.dumps(content, ensure_ascii=False), []
    if type(content) in (int, float) and math.isfinite(content):
        return str(content), []
    if not are_parts:
        raise row.error(f"the content of {place} must be text, or parts with a type and text, not {quoted(content)}.")
    texts = []
    for part in content:
        if part["type"] not in _TEXT_PARTS:
            raise row.error(f"{place} has a part of type {quoted(part['type'])}, and only text can be read. Remove it.")
        text = part.get("content") if part.get("text") is None else part["text"]
        if not isinstance(text, str):
            raise row.error(f"a part of {place} has no text. Give it some, or remove it.")
        texts.append(text)
    return "".join(texts), content


def _is_trained(
    row: Row, place: str, role: str, fields: dict[str, Any], parts: list[dict[str, Any]], names: tuple[str, ...]
) -> bool:
    """Follows the flags on a turn and on its parts, as far as they train a whole assistant's turn or none of it."""

    def wishes(holder: dict[str, Any]) -> set[bool]:
        flags = {name: holder[name] for name in names if holder.get(name) is not None}
        for name, value in flags.items():
            if value not in (0, 1):
                raise row.error(f"{name} is {quoted(value)} in {place}, and can only be true, false, 1 or 0.")
        return {bool(value) != (name == "masked") for name, value in flags.items()}

    if fields.get("train_detail") or fields.get("training_detail"):
        raise row.error(f"{place} marks ranges to train on, and a turn is trained whole or not at all. Remove them.")
    of_turn = wishes(fields) or {role == "assistant"}
    found = {wish for part in parts for wish in wishes(part) or of_turn} or of_turn
    if len(found) > 1:
        raise row.error(f"{place} is marked to be trained in part, and a turn is trained whole or not at all.")
    if found == {True} and role != "assistant":
        raise row.error(f"{place} is marked to be trained, and only an assistant's turns are. Remove the mark.")
    return found == {True}


def _tool_calls(row: Row, place: str, value: Any) -> list[dict[str, Any]]:
    given = parsed(row, f"the tool call in {place}", value)
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
            raise row.error(f"a tool call in {place} must have a function's name and arguments, not {quoted(call)}.")
        arguments = parsed(row, f"`arguments` in {place}", function.get("arguments") or {})
        if not isinstance(arguments, dict):
            raise row.error(f"the arguments of a tool call in {place} must be an object, not {quoted(arguments)}.")
        identity = {} if call.get("id") is None else {"id": call["id"]}
        calls.append(identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls
