"""Parses what a model has generated into its reasoning, its answer and its tool calls.

A reference is the text that the model is trained to write, and goes through the same parser. So a model that writes
its targets scores perfectly, whatever markers its chat template puts around them.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from train_entry.tasks.chats.tool_calls import CallSyntax, ToolCall, Tools, marker_pattern

# A marker at a prompt's end lies within so many tokens, even of single bytes.
_PROMPT_END_TOKENS = 64
CHANGED_BY_TOKENIZER = (
    "the tokenizer changes the target, so the model cannot write it exactly. "
    "It may lack a character, or put a space after one of model.added_tokens."
)
"""The warning for a reference that fails `ResponseParser.survives_tokenizer`."""


@dataclass(frozen=True)
class Response:
    """One turn of a model, without the markers of its chat template."""

    answer: str
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()

    def scored_text(self) -> str:
        """Returns what the metrics of text compare: the answer, and a line for each call."""
        return "\n".join(filter(None, [self.answer, *(call.canonical() for call in self.tool_calls)]))


@dataclass(frozen=True)
class Markers:
    """What a template writes before and after a part of a turn."""

    opening: str
    closing: str

    def are_open_after(self, prompt: str) -> bool:
        """Tells whether a prompt ends with the opening marker, so that the model starts inside the part."""
        return bool(re.search(rf"{marker_pattern(self.opening)}\s*\Z", prompt))

    def split(self, text: str, is_open: bool = False, is_cut: bool = False) -> tuple[str | None, str]:
        """Returns the part that starts the text, or None if there is none, and the rest.

        A part with no closing marker counts only if the text `is_cut`. If the model stopped there, it is the answer.
        """
        opening = re.match(rf"\s*{marker_pattern(self.opening)}", text)
        if not (opening or is_open):
            return None, text
        inside = text[opening.end() :] if opening else text
        if closing := re.search(marker_pattern(self.closing), inside):
            return inside[: closing.start()].strip(), inside[closing.end() :].lstrip()
        return (inside.strip(), "") if is_cut else (None, text)

    def unwrap(self, text: str) -> str:
        """Returns the text without either marker at its ends."""
        if self.opening.strip():
            text = re.sub(rf"\A\s*{marker_pattern(self.opening)}", "", text)
        if self.closing.strip():
            text = re.sub(rf"{marker_pattern(self.closing)}\s*\Z", "", text)
        return text


THINK = Markers("<think>", "</think>")
"""The markers of reasoning that data holds in the text of an answer, whatever the template's own are."""


@dataclass(frozen=True)
class ResponseFormat:
    """The markers of a turn. The default is that of text that no template has written."""

    reasoning: Markers | None = None
    answer: tuple[Markers, ...] = ()
    """The markers around an answer, which may be others if it comes with calls."""
    calls: CallSyntax | None = None
    expects_reasoning: bool = False
    """Whether the template or the training data has reasoning, so that every prediction has a field for it."""

    def read(self, text: str, prompt: str = "", tools: Tools = (), is_cut: bool = False) -> Response:
        """Returns the parts of a text that follows `prompt`. A text that has no markers is the answer as it is."""
        markers = self.reasoning or THINK
        reasoning, rest = markers.split(text, markers.are_open_after(prompt), is_cut)
        rest, calls = self.calls.extract(rest, tools) if self.calls else (rest, [])
        for around in self.answer:
            rest = around.unwrap(rest)
        if not reasoning:
            reasoning, rest = THINK.split(rest, is_cut=is_cut)
        return Response(text if rest == text else rest.strip(), reasoning or None, tuple(calls))


@dataclass(frozen=True)
class ResponseParser:
    """Turns generated ids, and the texts that they are compared with, into a `Response` each.

    A generation ends before any of `stop_ids` or `stop_strings`. Special tokens are text like any other, except those
    that start, end or pad a sequence, the unknown token, and `hidden_ids`. Both sides lose those.
    """

    tokenizer: Any
    stop_ids: list[int]
    format: ResponseFormat = ResponseFormat()
    hidden_ids: Sequence[int] = ()
    stop_strings: Sequence[str] = ()

    def parse(self, ids: Sequence[int], prompt_ids: Sequence[int] = (), tools: Tools = ()) -> Response:
        """Parses the ids that were generated after a prompt. Unless they hold a stop token, they count as cut off.

        `tools` give the types of arguments, where the template writes a text and a number alike. Nothing that a model
        can write raises an error: a malformed call stays in the answer.
        """
        text, is_cut = self.written_text(ids)
        return self.parse_text(text, prompt_ids, tools, is_cut)

    def written_text(self, ids: Sequence[int]) -> tuple[str, bool]:
        """Returns the text of generated ids up to its stop, with all its markers, and whether it is cut off."""
        length = next((index for index, id_ in enumerate(ids) if id_ in self.stop_ids), len(ids))
        text = self._decode([id_ for id_ in ids[:length] if id_ not in self._hidden_tokens])
        stops = [text.index(stop) for stop in self.stop_strings if stop in text]
        return text[: min(stops, default=None)], length == len(ids) and not stops

    def parse_text(
        self, text: str, prompt_ids: Sequence[int] = (), tools: Tools = (), is_cut: bool = False
    ) -> Response:
        """Parses a text that follows a prompt and lacks its stop token, such as a reference."""
        for token in self._hidden_tokens.values():
            text = text.replace(token, "")
        return self.format.read(text, self.end_of_prompt(prompt_ids), tools, is_cut)

    def end_of_prompt(self, prompt_ids: Sequence[int]) -> str:
        """Returns enough of a prompt's text to tell whether it opens the reasoning."""
        return self._decode(prompt_ids[-_PROMPT_END_TOKENS:])

    def survives_tokenizer(self, text: str, ids: Sequence[int], prompt_ids: Sequence[int] = ()) -> bool:
        """Tells whether a model that generates the ids of a reference would be scored as having written it."""
        if self._decode(ids[:-1]) == text:
            return True
        generated, reference = self.parse(ids, prompt_ids), self.parse_text(text, prompt_ids)
        return generated.scored_text().strip() == reference.scored_text().strip()

    @functools.cached_property
    def _hidden_tokens(self) -> dict[int, str]:
        """The text of each token that both sides lose, by its id."""
        framing = (getattr(self.tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk"))
        ids = sorted({id_ for id_ in (*framing, *self.hidden_ids) if id_ is not None})
        return dict(zip(ids, self.tokenizer.convert_ids_to_tokens(ids), strict=True))

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
