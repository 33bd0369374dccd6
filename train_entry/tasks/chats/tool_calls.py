"""Reads tool calls from generated text, in a syntax that is inferred from two calls that a chat template has written.

Templates spell a call in a few ways, and put many different markers around it. So each spelling has a reader here,
and the markers are taken to be whatever else the template wrote.
"""

import ast
import functools
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing.content_parsers import parse_content

Tools = Sequence[Mapping[str, Any]]
"""The descriptions of tools, as a chat template takes them."""


@dataclass(frozen=True)
class ToolCall:
    """A call of a function."""

    name: str
    arguments: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        """Returns the call as an item of a message's `tool_calls`."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}

    def canonical(self) -> str:
        """Returns a text that is the same for equal calls. The order of keys is ignored, and 2.0 is 2, but not true."""
        arguments = json.loads(json.dumps(self.arguments), parse_float=_number)
        return f"{self.name} {json.dumps(arguments, ensure_ascii=False, sort_keys=True)}"


SAMPLE_CALLS = (
    ToolCall("sample_tool", {"first_key": "first_value", "second_key": "second_value", "third_key": 7}),
    ToolCall("other_tool", {"first_key": "other_value"}),
)
SAMPLE_IDS = ("sampleid1", "sampleid2")
"""The calls and their ids that `infer_call_syntax` looks for. Mistral's templates insist on ids of nine characters."""

_CallReader = Callable[[str, int, Tools], tuple[ToolCall, int]]
"""Returns the call that starts at a position of a text, and its end. Raises one of `_MALFORMED` if there is none."""
_ArgumentsReader = Callable[[str, int, Mapping[str, Any]], tuple[Any, int]]
"""The same for a call's arguments, given the schema of each parameter."""

_MALFORMED = (ValueError, RecursionError)
_NAME = r"[^\s<>(){}\[\]\"](?:[^\n<>(){}\[\]\"]*[^\s<>(){}\[\]\"])?"
_SAMPLE_WORDS = {call.name: _NAME for call in SAMPLE_CALLS} | dict.fromkeys(SAMPLE_IDS, r"[\w.:-]*")
_PIECES = re.compile(rf"{'|'.join(_SAMPLE_WORDS)}|<[^<>\s]+>|[^\W\d_]+|\d+|\S")


def marker_pattern(marker: str) -> str:
    """Returns a pattern for what a template wrote, with any spacing, and with any name, id and number of a call."""
    pieces = _PIECES.findall(marker)
    return r"\s*".join(r"\d+" if each.isdigit() else _SAMPLE_WORDS.get(each, re.escape(each)) for each in pieces)


@dataclass(frozen=True)
class CallSyntax:
    """How a template writes the calls of one turn: a call's reader, and the markers around and between the calls."""

    read_call: _CallReader
    before: str
    between: str | None
    """None if the template writes only one call in a turn."""
    after: str

    @property
    def opening_pattern(self) -> str:
        """The pattern of the text with which calls begin. Without a marker, an answer may have it too."""
        if self.before.strip():
            return marker_pattern(self.before)
        return r'\{\s*"' if self.read_call is _read_json_call else r"(?m:^)[\w.-]+\s*[(<{]"

    def extract(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """Returns the text without its calls, and the calls. Malformed ones stay in the text."""
        is_marked = bool(self.before.strip())
        for opening in re.finditer(marker_pattern(self.before) if is_marked else r"(?m)^|(?=[{\[])", text):
            try:
                calls, end = self._read_calls(text, opening.end(), tools)
            except _MALFORMED:
                continue
            # With no marker, only their place at the end and a name of one word tell calls from an answer.
            if is_marked or not (text[end:].strip() or any(" " in call.name for call in calls)):
                rest, later = self.extract(text[end:], tools) if is_marked else ("", [])
                return text[: opening.start()] + rest, calls + later
        return text, []

    def _read_calls(self, text: str, position: int, tools: Tools) -> tuple[list[ToolCall], int]:
        call, position = self.read_call(text, _after("", text, position), tools)
        calls = [call]
        while self.between is not None:
            try:
                call, position = self.read_call(text, _after(self.between, text, position), tools)
            except _MALFORMED:
                break
            calls.append(call)
        # This fails on NaN and on half of a character, which could not be printed.
        json.dumps([call.arguments for call in calls], ensure_ascii=False, allow_nan=False).encode()
        return calls, _after(self.after, text, position)


def infer_call_syntax(one_call: str, two_calls: str) -> CallSyntax | None:
    """Returns the syntax of a text with the first of `SAMPLE_CALLS` and one with both, or None if no reader fits."""
    for read_call in _candidate_readers(one_call):
        if (first := _find(SAMPLE_CALLS[0], read_call, one_call)) is None:
            continue
        spans = [_find(call, read_call, two_calls) for call in SAMPLE_CALLS]
        between = two_calls[spans[0][1] : spans[1][0]] if spans[0] and spans[1] else None
        return CallSyntax(read_call, one_call[: first[0]], between, one_call[first[1] :])
    return None


def _find(call: ToolCall, read_call: _CallReader, text: str) -> tuple[int, int] | None:
    """Returns the start and the end of the first place at which the reader gives the call."""
    for start in re.finditer(rf"{call.name}|\{{", text):
        try:
            found, end = read_call(text, start.start(), ())
        except _MALFORMED:
            continue
        if found == call:
            return start.start(), end
    return None


def _candidate_readers(sample: str) -> Iterator[_CallReader]:
    """Yields each reader whose markers can be told from the text of the first sample call."""
    yield _read_json_call

    def named(marker: str, read_arguments: _ArgumentsReader) -> _CallReader:
        return functools.partial(_read_named_call, re.compile(rf"({_NAME})\s*{marker_pattern(marker)}"), read_arguments)

    words = ("sample_tool", "first_key", "first_value", "second_key", "second_value", "third_key", "7")
    if not (found := re.search("(.*?)".join(words), sample, re.DOTALL)):
        return
    before_key, before_text, after_text, _, _, before_number = found.groups()
    if "{" in before_key:  # {"key": "value"}, or Gemma's {key:<|"|>value<|"|>}
        marker, quote = before_key.rpartition("{")[0], before_text.partition(":")[2].strip()
        yield named(marker, _read_json)
        options = {"unquoted_keys": True, "string_delims": [[quote, quote]]}
        yield named(marker, functools.partial(_read_up_to, "}", lambda text: parse_content(text, "json", options)))
    if "(" in before_key:  # (key="value")
        yield named(before_key.rpartition("(")[0], functools.partial(_read_up_to, ")", _python_arguments))
    if closing := re.match(r"\s*<[^<>]+>", after_text):  # <parameter=key>value</parameter>
        opening = after_text[closing.end() :].strip()
        tags = _TaggedArguments(opening, before_text, before_number, closing[0])
        yield named(before_key.rstrip().removesuffix(opening), tags.read)


def _read_json_call(text: str, start: int, tools: Tools) -> tuple[ToolCall, int]:
    """Reads a JSON object that holds both the name and the arguments."""
    value, end = _read_json(text, start, {})
    match value.get("function", value) if isinstance(value, dict) else None:
        case {"name": str(name), **others} | {"tool_name": str(name), **others}:
            arguments = next((others[key] for key in ("arguments", "parameters", "args") if key in others), None)
            return _call(name, json.loads(arguments) if isinstance(arguments, str) else arguments), end
    raise ValueError("no name")


def _read_named_call(
    head: re.Pattern[str], read_arguments: _ArgumentsReader, text: str, start: int, tools: Tools
) -> tuple[ToolCall, int]:
    """Reads a name and a marker, which `head` matches, and then the arguments."""
    if not (found := head.match(text, start)):
        raise ValueError("no name")
    arguments, end = read_arguments(text, _after("", text, found.end()), _parameters_of(found[1], tools))
    return _call(found[1], arguments), end


def _call(name: str, arguments: Any) -> ToolCall:
    if not isinstance(arguments, dict):
        raise ValueError("no arguments")
    return ToolCall(name, arguments)


def _read_json(text: str, start: int, parameters: Mapping[str, Any]) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, start)


def _read_up_to(
    bracket: str, parse: Callable[[str], Any], text: str, start: int, parameters: Mapping[str, Any]
) -> tuple[Any, int]:
    """Reads the shortest text that ends with the bracket and parses. transformers' parsers take only whole texts."""
    end = start
    while True:
        end = text.index(bracket, end) + 1
        try:
            return parse(text[start:end]), end
        except _MALFORMED:
            continue


def _python_arguments(text: str) -> Any:
    (call,) = parse_content(f"[f{text}]", "python-call-list", {})
    return call["arguments"]


@dataclass(frozen=True)
class _TaggedArguments:
    """Arguments whose values stand between tags, with no quotes that would tell a text from a number."""

    before_key: str
    before_text: str
    before_number: str
    """What lies between a key and a value that is no text. Some templates mark the type there."""
    after_value: str

    def read(self, text: str, position: int, parameters: Mapping[str, Any]) -> tuple[Any, int]:
        arguments = {}
        while found := self._argument.match(text, position):
            key, value, position = found["key"], found["value"], found.end()
            if wrapped := re.fullmatch(r"<!\[CDATA\[(.*)]]>", value, re.DOTALL):
                arguments[key] = wrapped[1]
            elif self.before_text != self.before_number:
                arguments[key] = value if found["is_text"] else _literal(value)
            else:
                arguments[key] = _typed(value, parameters.get(key))
        return arguments, position

    @functools.cached_property
    def _argument(self) -> re.Pattern[str]:
        """The pattern of one argument. A value loses only the line breaks that the template puts around it."""
        text, number = marker_pattern(self.before_text), marker_pattern(self.before_number)
        lead, trail = r"\n?" * self.before_text.endswith("\n"), r"\n?" * self.after_value.startswith("\n")
        return re.compile(
            rf"\s*{marker_pattern(self.before_key)}\s*(?P<key>[^<>\n]+?)\s*(?:(?P<is_text>{text})|{number})"
            rf"{lead}(?P<value>.*?){trail}{marker_pattern(self.after_value)}",
            re.DOTALL,
        )


def _typed(text: str, schema: Any) -> Any:
    """Returns the text itself for a parameter that is described as a string, and otherwise what it spells."""
    declared = schema.get("type") if isinstance(schema, dict) else None
    types, value = declared if isinstance(declared, list) else [declared], _literal(text)
    is_null = value is None and "null" in types
    return text if ("string" in types or "str" in types or isinstance(value, str)) and not is_null else value


def _literal(text: str) -> Any:
    """Returns the JSON value that a text spells in JSON or in Python, or else the text."""
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # they are about escapes in Python's source
                value = parse(text.strip())
            if json.loads(json.dumps(value, allow_nan=False)) == value:  # which "1, 2", a tuple, is not
                return value
        except (*_MALFORMED, SyntaxError, TypeError, MemoryError):
            continue
    return text


def _parameters_of(name: str, tools: Tools) -> Mapping[str, Any]:
    for tool in tools:
        match tool:
            case {"function": {"name": str(own), "parameters": {"properties": dict(properties)}}} if own == name:
                return properties
    return {}


def _after(marker: str, text: str, position: int) -> int:
    """Returns the position after a marker that must come next, and after the spaces around it."""
    if not (found := re.compile(rf"\s*+{marker_pattern(marker)}\s*").match(text, position)):
        raise ValueError("no marker")
    return found.end()


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value
