"""A tokenizer's chat template: how it writes a chat, and with which tokens it ends the assistant's turns."""

import datetime
import functools
import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from train_entry.data.language.chats import Chat, Message
from train_entry.data.reading import refuse_or_warn
from train_entry.errors import InputError, first_line, listed
from train_entry.tasks.chats import samples
from train_entry.tasks.chats.responses import Markers
from train_entry.tasks.chats.samples import ANSWER, QUESTION

PINNED_TIME = datetime.datetime(2025, 1, 1, 12, tzinfo=datetime.UTC)
"""What a template reads from the clock, so that a run has the same tokens on whichever day it is resumed."""
TAG = r"<[^<>\s]{1,60}>"
"""The pattern of a marker such as <|end|> or </think>, which need not be a token."""

_ANY_TAG = re.compile(rf"{TAG}|\[/?[A-Z_]+]")
_PIECE = re.compile(rf"{_ANY_TAG.pattern}|.", re.DOTALL)
_MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|<\w+_of_\w+>|</?s>")
# transformers hands a template no functions, so a macro takes the place of its clock.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set clock = namespace(text=format) %}"
    "{% for code, value in pinned_time %}{% set clock.text = clock.text.replace(code, value) %}{% endfor %}"
    "{{ clock.text }}{% endmacro %}\n"
)
_TIME_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters if letter != "s"]
_PINNED_VALUES = [(code, PINNED_TIME.strftime(code)) for code in _TIME_CODES]


@dataclass(frozen=True)
class TurnEnds:
    """The tokens with which a template ends the assistant's turns."""

    answer: str
    """The token after an answer that is a chat's last turn."""
    call: str
    """The token after a tool call."""
    earlier: str | None
    """The token after an answer that another turn follows, if there is one."""
    are_written: bool
    """Whether the template writes the token after a chat's last turn. Some write it only to start the next one."""


@dataclass(frozen=True)
class _Dialect:
    """How the messages that a template takes differ from those that transformers documents."""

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


def shared_length(text: str, start: int, other: str) -> int:
    """Returns how much of `other` the text has at `start`. A marker counts only if all of it is there."""
    if text.startswith(other, start):
        return len(other)
    return next(
        piece.start() for piece in _PIECE.finditer(other) if not text.startswith(piece[0], start + piece.start())
    )


class ChatTemplate:
    """Renders chats in transformers' sandbox. `params` are further variables of the template."""

    def __init__(self, tokenizer: Any, params: Mapping[str, Any], is_lenient: bool = False) -> None:
        self._is_lenient = is_lenient
        self._tokenizer = tokenizer
        self._params = dict(params)
        self._tokens = [token for token in tokenizer.get_added_vocab() if token.strip()]

    def render(self, chat: Chat, messages: Sequence[Message], as_prompt: bool = False) -> str:
        """Returns the text of some messages of the chat. A prompt ends with the start of the assistant's turn."""
        try:
            return self._render(messages, as_prompt, chat.tools, chat.template_params)
        except Exception as error:  # a template is a program, and may raise anything
            raise chat.row.error(
                f"the chat template refuses this chat: {first_line(error).rstrip('.')}. "
                "Mend the row, or set model.chat_template."
            ) from None

    def refuse_unless_lenient(self, error: InputError) -> None:
        """Refuses a row that the template can write only in part, unless `data.lenient` is set."""
        if not self._is_lenient:
            refuse_or_warn(str(error), is_lenient=False)

    @functools.cached_property
    def reasoning_markers(self) -> Markers | None:
        """What stands around a turn's reasoning, if the template writes reasoning and sets it apart from the answer."""

        def after_question(*turns: Message) -> str:
            return self._try_sample(turns, self._dialect, samples.REASONING_ON).partition("QUESTION")[2]

        prompt, plain = after_question(), after_question(ANSWER).partition("ANSWER")[0]
        before, found, after = after_question(samples.REASONED_ANSWER).partition("REASONING")
        if found:
            between, answer_opening = after.partition("ANSWER")[0], plain[shared_length(plain, 0, prompt) :]
            closing = between.removesuffix(answer_opening) if between.strip() != answer_opening.strip() else between
        else:  # some write reasoning only before a call
            before, found, after = after_question(samples.REASONED_CALL).partition("REASONING")
            closing = after[: tag.end()] if (tag := _ANY_TAG.search(after)) else ""
        opening = before[shared_length(before, 0, prompt) :]
        if not opening.strip():  # the prompt has it
            opening = before[max((tag.start() for tag in _ANY_TAG.finditer(before)), default=0) :]
        return Markers(opening, closing) if opening.strip() and closing.strip() else None

    @functools.cached_property
    def ends(self) -> TurnEnds:
        """The ends of turns, as a few short chats show them."""
        last = self._sample([QUESTION, ANSWER]).rpartition("ANSWER")[2]
        longer = self._sample([QUESTION, ANSWER, QUESTION | {"content": "AGAIN"}, ANSWER | {"content": "DONE"}])
        between = longer.rpartition("ANSWER")[2].partition("AGAIN")[0]
        # What follows only the last turn, as Phi's end of text does, is no part of the turn.
        closing = last[: shared_length(between, 0, last)]
        if tokens := self._tokens_in(closing):
            # Some templates always end with the assistant's header, whose start is also that of the user's.
            if last != closing and self._render([QUESTION], as_prompt=True).endswith(f"QUESTION{last}"):
                tokens, closing = tokens[:1], closing[: closing.index(tokens[0]) + len(tokens[0])]
            return TurnEnds(tokens[-1], self._call_end(last[len(closing) :], True) or tokens[-1], tokens[-1], True)
        if markers := re.findall(TAG, closing):
            raise InputError(
                f"The chat template ends a turn with {markers[-1]}, which is not a token of this tokenizer, so the "
                "model could not stop on it. List it in model.added_tokens, or set another model.chat_template."
            )
        earlier = next((token for token in self._tokens_in(between) if between.lstrip().startswith(token)), None)
        written = self._tokens_in(last)
        answer = written[-1] if written else earlier or self._tokenizer.eos_token
        if answer is None:
            raise InputError(
                "Neither the chat template nor the tokenizer has a token that ends an answer. "
                "Name one in model.tokenizer_params.eos_token."
            )
        call = self._call_end("", bool(written)) if earlier else None
        return TurnEnds(answer, call or answer, earlier, bool(written))

    def without_end(self, turn: str) -> str:
        """Returns the text of an assistant's turn without the token that ends it."""
        tokens = filter(None, (self.ends.answer, self.ends.call, self.ends.earlier))
        return turn.removesuffix(next(filter(turn.endswith, tokens), ""))

    @property
    def stop_ids(self) -> list[int]:
        return list(self._tokenizer.convert_tokens_to_ids(list(dict.fromkeys([self.ends.answer, self.ends.call]))))

    @functools.cached_property
    def problems(self) -> list[str]:
        """What is amiss with the template for this tokenizer, and still lets a model train."""
        problems = []
        markers = dict.fromkeys(_MARKER.findall(self._sample([QUESTION, ANSWER])))
        if unknown := [marker for marker in markers if marker not in self._tokens]:
            problems.append(
                f"the chat template writes {listed(unknown)}, which the tokenizer splits into pieces. "
                "Unless the model was trained that way, list each in model.added_tokens."
            )
        if self.ends.earlier is None:
            problems.append(
                f"the chat template ends no turn with a token, so only a chat's last answer ends with "
                f"{self.ends.answer}. Write eos_token after each answer in model.chat_template."
            )
        return problems

    @functools.cached_property
    def _dialect(self) -> _Dialect:
        """The usual dialect, with each change without which the template fails or loses a part of a turn."""

        def writes_answer(dialect: _Dialect) -> bool:
            return "ANSWER" in self._try_sample([ANSWER], dialect, {})

        def writes_arguments(dialect: _Dialect) -> bool:
            text = self._try_sample([samples.ONE_CALL], dialect, {})
            return "first_value" in text and "{'first_key': 'first_value'" not in text  # as Jinja prints a dict

        usual = _Dialect()
        dialect = next(filter(writes_answer, [usual, _Dialect(content_in_parts=True)]), usual)
        return next(filter(writes_arguments, [dialect, replace(dialect, arguments_as_text=True)]), dialect)

    def _call_end(self, after_last_turn: str, is_written: bool) -> str | None:
        """Returns the token after a tool call, or None if the template writes no tool calls."""
        try:
            chat = [QUESTION, samples.ONE_CALL]
            alone = self._render(chat).removesuffix(after_last_turn).partition("second_value")[2]
            answered = "" if is_written else self._render([*chat, samples.RESULT]).partition("second_value")[2]
        except Exception:
            return None
        tokens = self._tokens_in(alone)[-1:] if is_written else self._tokens_in(answered[len(alone) :])
        return tokens[0] if tokens else None

    def _tokens_in(self, text: str) -> list[str]:
        """Returns the tokenizer's added tokens that the text holds, in their order there."""
        present = sorted((token for token in self._tokens if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, present)), text) if present else []

    def _sample(self, messages: list[Message]) -> str:
        try:
            text = self._render(messages)
        except Exception as error:
            raise InputError(
                f"The chat template fails on a plain question and answer: {first_line(error).rstrip('.')}. "
                "Set model.chat_template to one that works."
            ) from None
        if "ANSWER" not in text:
            raise InputError("The chat template does not write a plain answer as it is. Set model.chat_template.")
        return text

    def _try_sample(self, turns: Sequence[Message], dialect: _Dialect, params: Mapping[str, Any]) -> str:
        """Returns the text of the sample question and these turns, its prompt if there are none, or "" on failure."""
        tools = samples.TOOLS if turns and "tool_calls" in turns[-1] else None
        try:
            return self._render([QUESTION, *turns], not turns, tools, params, dialect)
        except Exception:
            return ""

    def _render(
        self,
        messages: Sequence[Message],
        as_prompt: bool = False,
        tools: list[dict[str, Any]] | None = None,
        params: Mapping[str, Any] | None = None,
        dialect: _Dialect | None = None,
    ) -> str:
        messages = list(map((dialect or self._dialect).spelled, messages))
        source, variables = self._tokenizer.get_chat_template(tools=tools), {**self._params, **(params or {})}
        if "strftime_now" in source:
            source, variables["pinned_time"] = _CLOCK + source, _PINNED_VALUES
        text: str = self._tokenizer.apply_chat_template(
            messages, tools, chat_template=source, add_generation_prompt=as_prompt, tokenize=False, **variables
        )
        return text


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
