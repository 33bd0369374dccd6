"""Learns how a chat template writes prompts, in terms that a Go template can follow.

A prompt is taken to be a row of slots: the texts of the messages, and the arguments of the calls. Before each slot
stands some glue, such as the end of one turn and the header of the next. The glue may hold variables, such as the
system prompt or a call's name, and a few conditions decide which glue it is. `go_template.py` writes the same in Go.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from train_entry.commands.ollama.probes import LESSON_TOOLS, Probe, Tool, lesson, lessons
from train_entry.tasks.chats.template import ChatTemplate

Glue = tuple[str, ...]
"""Texts, with the name of a variable between each two."""

JSON_STYLES: dict[str, dict[str, Any]] = {
    "spaced": {},
    "compact": {"separators": (",", ":")},
    "indented by 2": {"indent": 2},
    "indented by 4": {"indent": 4},
}
TRIMS = {"trimmed of line breaks": "\n", "trimmed": " \t\r\n"}
"""With `JSON_STYLES`, the filters that a template may apply to a value."""

_PADDED = '\n\n\n\n  PADDED"TEXT  \n\n\n\n'
_TEXTS = {
    "system": ("su", 0, "content"),
    "user": ("u", 0, "content"),
    "answer": ("uau", 1, "content"),
    "reasoning": ("uCr", 1, "reasoning_content"),
    "result": ("ucr", 2, "content"),
}
"""For each kind of text, a chat that has one, with the number of its message and its field."""


@dataclass(frozen=True)
class Slot:
    """A text or a call's arguments. The slot of kind `end` is empty, and its glue opens the assistant's turn."""

    kind: str
    value: Any
    conditions: frozenset[str]
    """The conditions that hold at this slot, as the Go template spells them."""
    variables: Mapping[str, str]


@dataclass(frozen=True)
class Choice:
    """A node of the decision tree that gives a slot's glue. A leaf of None says that the slot is left out."""

    condition: str
    then: "Tree"
    otherwise: "Tree"


Tree = Choice | Glue | None


@dataclass(frozen=True)
class ToolList:
    """How a template writes the descriptions of tools."""

    is_wrapped: bool
    """Whether each has its `type` and `function`, or is the function alone."""
    style: str
    separator: str = ""

    def text(self, tools: list[Tool]) -> str:
        return self.separator.join(filtered(t if self.is_wrapped else t["function"], self.style) for t in tools)


@dataclass(frozen=True)
class ArgumentTags:
    """How a template writes each argument between tags, as `<parameter=key>value</parameter>`."""

    opening: str
    middle: str
    closing: str
    has_python_constants: bool
    """Whether a value of true, false or null is spelt as in Python."""

    def text(self, arguments: Mapping[str, Any]) -> str:
        """Writes the texts, numbers and lists that the probes have."""
        values = {
            key: filtered(value, None if isinstance(value, str) else "spaced") for key, value in arguments.items()
        }
        return "".join(f"{self.opening}{key}{self.middle}{value}{self.closing}" for key, value in values.items())


@dataclass(frozen=True)
class PromptLayout:
    """An imitation of a chat template."""

    filters: Mapping[str, str | None]
    """What is done to each kind of slot."""
    tool_list: ToolList | None
    argument_tags: ArgumentTags | None
    trees: Mapping[str, Tree]
    """The glue of each kind of slot."""

    def prompt(self, probe: Probe) -> str:
        text, after = "", "start"
        for slot in self.slots(probe):
            glue = self.trees.get(slot.kind)
            while isinstance(glue, Choice):
                glue = glue.then if glue.condition in _conditions(slot, after) else glue.otherwise
            if glue is not None:
                text += "".join(slot.variables.get(part, "") if i % 2 else part for i, part in enumerate(glue))
                text, after = text + self.written(slot), slot.kind
        return text

    def written(self, slot: Slot) -> str:
        if slot.kind == "call" and self.argument_tags:
            return self.argument_tags.text(slot.value)
        return filtered(slot.value, self.filters.get(slot.kind))

    def slots(self, probe: Probe) -> Iterator[Slot]:
        messages, variables = probe.messages, {}
        has_system = messages[0]["role"] == "system"
        if has_system:
            variables["system"] = filtered(messages[0]["content"], self.filters["system"])
        if probe.tools and self.tool_list:
            variables["tools"] = self.tool_list.text(probe.tools)
        of_chat = {"$.Tools": probe.tools, "$hasSystem": has_system, "$noThinking": probe.no_thinking}
        last_question = max(index for index, message in enumerate(messages) if message["role"] == "user")

        def slot(kind: str, value: Any, conditions: Mapping[str, Any], **own: str) -> Slot:
            return Slot(kind, value, frozenset(name for name, holds in conditions.items() if holds), variables | own)

        for index, message in list(enumerate(messages))[has_system:]:
            role, content = message["role"], message["content"]
            reasoning, calls = message.get("reasoning_content"), message.get("tool_calls", ())
            conditions = of_chat | {"$isCurrent": index >= last_question, "$m.ToolCalls": calls}
            if role == "tool":
                yield slot("result", content, conditions, name=message["name"], id=message["tool_call_id"])
            elif role != "assistant":
                yield slot(role, content, conditions)
            if reasoning:
                yield slot("reasoning", reasoning, conditions)
            if role == "assistant" and (content or not calls):
                yield slot("answer", content, conditions)
            for call in calls:
                name = call["function"]["name"]
                yield slot("call", call["function"]["arguments"], conditions, name=name, id=call["id"])
                variables |= {"lastName": name, "lastID": call["id"]}
        yield slot("end", "", of_chat)


def filtered(value: Any, name: str | None) -> str:
    if name in JSON_STYLES:
        return json.dumps(value, ensure_ascii=False, **JSON_STYLES[name])
    return str(value).strip(TRIMS[name] if name else "")


def learn_layout(template: ChatTemplate, with_tools: bool, without_start: str = "") -> PromptLayout:
    """Returns the layout that fits the template's prompts best, less the start token `without_start`."""
    filters = {kind: _text_filter(template, *place) for kind, place in _TEXTS.items()}
    filters["call"] = _style_of_arguments(template)
    layout = PromptLayout(filters, _tool_list(template), _argument_tags(template), {})
    seen: dict[str, dict[frozenset[str], Glue | None]] = defaultdict(dict)
    for probe in lessons(with_tools):
        if (rest := probe.prompt(template)) is None:
            continue
        rest, after = rest.removeprefix(without_start), "start"
        for slot in layout.slots(probe):
            text = layout.written(slot)
            before, found, later = rest.partition(text) if text else (rest, slot.kind, "")
            glue = _with_variables(before, slot.variables) if found else None
            seen[slot.kind].setdefault(_conditions(slot, after), glue)
            if found:
                rest, after = later, slot.kind
    return replace(layout, trees={kind: _tree(cases) for kind, cases in seen.items()})


def _conditions(slot: Slot, after: str) -> frozenset[str]:
    return slot.conditions | {f'eq $after "{after}"'}


def _with_variables(text: str, variables: Mapping[str, str]) -> Glue:
    names = {value: name for name, value in variables.items()}
    parts = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
    return tuple(names[part] if index % 2 else part for index, part in enumerate(parts))


def _tree(cases: Mapping[frozenset[str], Glue | None]) -> Tree:
    """Returns a small tree that gives each case its glue. It splits first where that leaves the fewest kinds of it."""
    if len(outcomes := set(cases.values())) == 1:
        return outcomes.pop()

    def sides(condition: str) -> list[dict[frozenset[str], Glue | None]]:
        return [{case: glue for case, glue in cases.items() if (condition in case) == holds} for holds in (True, False)]

    telling = sorted(frozenset.union(*cases) - frozenset.intersection(*cases), reverse=True)
    best = min(telling, key=lambda condition: sum(len(set(side.values())) for side in sides(condition)))
    return Choice(best, *map(_tree, sides(best)))


def _text_filter(template: ChatTemplate, shape: str, number: int, field: str) -> str | None:
    probe = lesson(shape, has_tools="r" in shape)
    probe.messages[number][field] = _PADDED
    prompt = probe.prompt(template) or ""
    return next((name for name in (None, "spaced", *TRIMS) if filtered(_PADDED, name) in prompt), None)


def _style_of_arguments(template: ChatTemplate) -> str:
    probe = lesson("ucr", has_tools=True)
    arguments, prompt = probe.messages[1]["tool_calls"][0]["function"]["arguments"], probe.prompt(template) or ""
    return next((style for style in JSON_STYLES if filtered(arguments, style) in prompt), "spaced")


def _argument_tags(template: ChatTemplate) -> ArgumentTags | None:
    probe = lesson("ucr", has_tools=True)
    probe.messages[1]["tool_calls"][0]["function"]["arguments"] = {"key_1": "VALUE", "key_2": True}
    found = re.search(r"key_1(>[^V]*)VALUE(\s*</.*)(<[^<]*)key_2\1(True|true)", probe.prompt(template) or "", re.DOTALL)
    return ArgumentTags(found[3], found[1], found[2], found[4] == "True") if found else None


def _tool_list(template: ChatTemplate) -> ToolList | None:
    prompt = lesson("u", has_tools=True).prompt(template) or ""
    for candidate in (ToolList(is_wrapped, style) for is_wrapped in (True, False) for style in JSON_STYLES):
        first, second = (re.escape(candidate.text([tool])) for tool in LESSON_TOOLS)
        if found := re.search(f"{first}(.*){second}", prompt, re.DOTALL):
            return replace(candidate, separator=found[1])
    return None
