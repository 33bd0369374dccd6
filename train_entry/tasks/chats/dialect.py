"""The spelling in which a chat template takes messages, which a few short chats show."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from train_entry.data.language.chats import Message
from train_entry.tasks.chats import samples

TrialRender = Callable[[list[Message]], str]
"""Returns a template's text for messages, or "" if it fails on them."""


@dataclass(frozen=True)
class Dialect:
    """How a template's messages differ from those that transformers documents."""

    content_in_parts: bool = False
    arguments_as_text: bool = False

    def spelled(self, message: Message) -> Message:
        """Returns a message as the template takes it."""
        message = dict(message)
        if self.content_in_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
        return message


def infer_dialect(render: TrialRender) -> Dialect:
    """Returns the usual dialect, with each change without which the template fails or loses a part of a turn."""

    def text(dialect: Dialect, turn: Message) -> str:
        return render([dialect.spelled(samples.QUESTION), dialect.spelled(turn)])

    def writes_answer(dialect: Dialect) -> bool:
        return "ANSWER" in text(dialect, samples.ANSWER)

    def writes_arguments(dialect: Dialect) -> bool:
        written = text(dialect, samples.ONE_CALL)
        return "first_value" in written and "{'first_key': 'first_value'" not in written  # as Jinja prints a dict

    usual = Dialect()
    dialect = next(filter(writes_answer, [usual, Dialect(content_in_parts=True)]), usual)
    return next(filter(writes_arguments, [dialect, replace(dialect, arguments_as_text=True)]), dialect)


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
