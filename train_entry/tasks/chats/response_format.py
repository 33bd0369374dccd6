"""Infers how to parse a model's turns from how a few sample turns are written for training."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from train_entry.data.language.chats import Chat, Message, Turn
from train_entry.data.tables import Row
from train_entry.errors import InputError
from train_entry.tasks.chats import samples
from train_entry.tasks.chats.answers import WrittenChat, written_chat
from train_entry.tasks.chats.responses import Markers, ResponseFormat
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.chats.tool_calls import infer_call_syntax


def infer_response_format(template: ChatTemplate) -> ResponseFormat:
    """Returns the format of the template's turns. It has no syntax of calls if there are none that can be read."""
    found = ResponseFormat(template.reasoning_markers)

    def unparsed(*turns: Message) -> str:
        """Returns what is left of the last sample turn after all that has been found so far."""
        written = _written_sample(template, turns, {})
        return found.read(written.reference or "", written.prompt).answer if written else ""

    def with_markers_around_answer(*turns: Message) -> ResponseFormat:
        opening, answer, closing = unparsed(*turns).partition("ANSWER")
        is_wrapped = answer and (opening + closing).strip()
        return replace(found, answer=(*found.answer, Markers(opening, closing))) if is_wrapped else found

    found = with_markers_around_answer(samples.ANSWER)
    calls = [_without_empty_answer(unparsed(turn), found) for turn in (samples.ONE_CALL, samples.TWO_CALLS)]
    found = replace(found, calls=infer_call_syntax(*calls))
    if found.calls:
        found = with_markers_around_answer(samples.ANSWER_WITH_CALL)
        found = with_markers_around_answer(samples.ONE_CALL, samples.RESULT, samples.ANSWER)
    return found


def reasoning_switch(template: ChatTemplate) -> dict[str, Any]:
    """Returns the variable without which the template would not train on reasoning, if there is such a one."""

    def kinds_of_reasoning(params: Mapping[str, Any]) -> int:
        chats = (_written_sample(template, [turn], params) for turn in (samples.REASONED_ANSWER, samples.REASONED_CALL))
        return sum("REASONING" in written.marked.text for written in chats if written)

    return max([{}, *({name: value} for name, value in samples.REASONING_ON.items())], key=kinds_of_reasoning)


def _written_sample(
    template: ChatTemplate, messages: Sequence[Message], params: Mapping[str, Any]
) -> WrittenChat | None:
    """Returns the text of the sample question and these messages, or None if the template cannot write them."""
    turns = [Turn(message, message["role"] == "assistant") for message in (samples.QUESTION, *messages)]
    tools = samples.TOOLS if "tool_calls" in messages[0] else None
    try:
        return written_chat(template, Chat(Row("a sample", 1, {}, {}), turns, tools, dict(params)))
    except InputError:
        return None


def _without_empty_answer(calls: str, response_format: ResponseFormat) -> str:
    """A template may write the markers of an answer before the calls even if there is no answer."""
    for markers in response_format.answer:
        calls = calls.removeprefix(markers.closing)
    return calls
