"""Chats that show how a chat template writes prompts, and others that check an imitation of it.

A chat is spelt with a letter for each message: `s` is a system prompt, `u` a user's turn, `r` a tool's result, `a` an
answer, `c` a call, `d` two calls, and `t` a text with a call. A capital letter adds reasoning to the assistant's turn.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from train_entry.data.language.chats import Chat, Message
from train_entry.data.tables.rows import Row
from train_entry.errors import InputError
from train_entry.tasks.chats import samples
from train_entry.tasks.chats.template import ChatTemplate

Tool = dict[str, Any]

CHATS = "plain chats"
TOOL_LIST = "the descriptions of tools"
SCHEMAS = "tools with required parameters, lists or special characters"
CALLS = "earlier tool calls and their results"
REASONED_CALLS = "the reasoning before a tool call"
ABOUT_TOOLS = (TOOL_LIST, SCHEMAS, CALLS, REASONED_CALLS)

_ROLES = {"s": "system", "u": "user", "r": "tool"}
_CALL_COUNTS = {"c": 1, "t": 1, "d": 2}
_PLAIN_SHAPES = ("u", "uau", "uauau", "uAu", "au", "uasu")
_SHAPES_WITH_CALLS = ("ucr", "udrr", "utr", "uCr", "uTr", "ucrcr", "ucrtr", "uCrCr", "uCrTr", "uaucr")
_SHAPES_AFTER_CALLS = ("ucrau", "udrrau", "utrau", "uCrAu", "uTrAu", "ucrcrau", "ucru")
_AWKWARD = ' "é", <b> & {x: [1]}\\\nend'


@dataclass(frozen=True)
class Probe:
    """A chat that waits for the assistant's turn."""

    messages: list[Message]
    tools: list[Tool] | None = None
    no_thinking: bool = False
    """Whether the request turns reasoning off, as Ollama's `think: false` does."""

    def prompt(self, template: ChatTemplate) -> str | None:
        """Returns the prompt that the chat template writes, or None if it refuses the chat."""
        params = dict.fromkeys(samples.REASONING_ON, False) if self.no_thinking else {}
        try:
            return template.render(Chat(Row("a probe", 1, {}, {}), [], self.tools, params), self.messages, True)
        except InputError:
            return None


def _tool(name: str, description: str, required: Sequence[str] = (), **properties: dict[str, Any]) -> Tool:
    """Returns a tool whose keys have the order that Ollama gives them."""
    parameters: Tool = {"type": "object", "properties": dict(sorted(properties.items()))}
    parameters |= {"required": list(required)} if required else {}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


_TEXT = {"type": "string", "description": "A text."}
LESSON_TOOLS = [_tool("first_tool", "One tool.", key=_TEXT), _tool("second_tool", "Another tool.", key=_TEXT)]
_TOOLS = [
    _tool("tide", "Tides.", port=_TEXT, days=_TEXT | {"type": "integer"}),
    _tool("wind", "Winds.", port=_TEXT),
    _tool("note", "Notes.", text=_TEXT),
]
_HARDER_TOOLS = [
    _tool("tide", f"Tides{_AWKWARD}", ["port"], port=_TEXT | {"enum": ["Ash", "Brill"]}),
    _tool("marks", "Marks.", values={"type": "array", "items": {"type": "number"}, "description": "Numbers."}),
]


def lesson(shape: str, has_tools: bool = False, no_thinking: bool = False) -> Probe:
    """Returns a chat in which every text, name and id occurs once, so that each can be found in its prompt."""
    messages = _messages(shape, "{}")
    for number, message in enumerate(messages):
        if message["role"] == "tool":
            message |= {"name": f"answered_{number}_", "tool_call_id": f"result{number:03}"}
        for index, call in enumerate(message.get("tool_calls", ())):
            call["function"] = {
                "name": f"called_{number}_{index}",
                "arguments": {"key_1": call["id"].upper(), "key_2": 7},
            }
    return Probe(messages, LESSON_TOOLS if has_tools else None, no_thinking)


def lessons(with_tools: bool) -> Iterator[Probe]:
    """Yields the chats from which a template's layout is learnt, the commonest kinds first."""
    kinds = [(shape, False) for shape in _PLAIN_SHAPES]
    if with_tools:
        kinds += [(shape, True) for shape in (*_PLAIN_SHAPES, *_SHAPES_WITH_CALLS, *_SHAPES_AFTER_CALLS)]
        kinds += [(shape, False) for shape in ("ucr", "ucrau")]
    for no_thinking, (shape, has_tools), system in itertools.product((False, True), kinds, ("", "s")):
        yield lesson(system + shape, has_tools, no_thinking)


def _messages(shape: str, text: str) -> list[Message]:
    """Returns the messages of a spelt chat. `text` has `{}` where each text gets a word of its own."""
    messages, open_calls = [], list[dict[str, Any]]()
    for number, letter in enumerate(shape):
        kind = letter.lower()
        content = "" if kind in "cd" else text.replace("{}", f"TEXT{number}_")
        message: Message = {"role": _ROLES.get(kind, "assistant"), "content": content}
        if letter.isupper():
            message["reasoning_content"] = text.replace("{}", f"THOUGHT{number}_")
        if kind in _CALL_COUNTS:
            message["tool_calls"] = [_call(number, index) for index in range(_CALL_COUNTS[kind])]
            open_calls += message["tool_calls"]
        if kind == "r":
            call = open_calls.pop(0)
            message |= {"name": call["function"]["name"], "tool_call_id": call["id"]}
        messages.append(message)
    return messages


def _call(number: int, index: int) -> dict[str, Any]:
    function = ("note", {"text": f"It{_AWKWARD}"}) if index else ("tide", {"days": number, "port": "Ash"})
    # Mistral's templates insist on ids of nine characters.
    id_ = f"call{number:03}{index:02}"
    return {"id": id_, "type": "function", "function": dict(zip(("name", "arguments"), function, strict=True))}


def _checks(
    *shapes: str, text: str = "{}" + _AWKWARD, tools: list[Tool] | None = None, no_thinking: bool = False
) -> list[Probe]:
    return [Probe(_messages(shape, text), tools, no_thinking) for shape in shapes]


CHECKS = {
    CHATS: _checks("u", "uauauau"),
    "system prompts": _checks("su", "suauauau"),
    "spaces around a message": _checks("suauau", text="\n {} \n"),
    "the reasoning of earlier turns": _checks("uAuauAu"),
    "requests with think: false": _checks("u", "suauau", no_thinking=True),
    TOOL_LIST: _checks("u", "suauau", tools=_TOOLS) + _checks("su", tools=_TOOLS[:1]),
    SCHEMAS: _checks("u", tools=_HARDER_TOOLS),
    CALLS: _checks("ucr", "suauaucrcrcr", "ucraucraucr", "suaudrr", "udrrauau", "uautrtr", tools=_TOOLS),
    REASONED_CALLS: _checks("uCr", "suCrCrAuCrTr", tools=_TOOLS),
}
"""Longer chats with other texts than the lessons', by the part of a prompt that they try."""
