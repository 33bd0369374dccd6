"""Hands out a response's reasoning and answer while they are generated, as far as later tokens cannot change them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import regex

from train_entry.tasks.chats.responses import THINK, Response, ResponseParser
from train_entry.tasks.chats.tool_calls import marker_pattern

Part = Literal["reasoning", "answer"]
OnText = Callable[[Part, str], object]

_LONGEST_MARKER = 500
_TOKENS_PARSED_FOR_EACH = 1024
"""A response is parsed whole, so a longer one than this is looked at less often than at each token."""


class ResponseStream:
    """Gives `on_text` the pieces of the response to one prompt. Tool calls, and all after them, wait for its end."""

    def __init__(self, parser: ResponseParser, prompt_ids: Sequence[int], on_text: OnText) -> None:
        self._parser, self._on_text = parser, on_text
        self._prompt = parser.end_of_prompt(prompt_ids)
        self._given: dict[Part, str] = {"reasoning": "", "answer": ""}
        self._reasoning = parser.format.reasoning or THINK
        calls = parser.format.calls
        self._call_opening = regex.compile(calls.opening_pattern) if calls else None
        pairs = [THINK, self._reasoning, *parser.format.answer]
        patterns = [marker_pattern(marker) for pair in pairs for marker in (pair.opening, pair.closing)]
        patterns += [*map(regex.escape, parser.stop_strings), calls.opening_pattern if calls else ""]
        self._endings = [regex.compile(rf"(?:{each})\Z") for each in dict.fromkeys(patterns) if each]

    def update(self, ids: Sequence[int]) -> None:
        """Takes all the ids so far."""
        if len(ids) % (1 + len(ids) // _TOKENS_PARSED_FOR_EACH) == 0:
            self._give(self.settled(ids))

    def settled(self, ids: Sequence[int]) -> Response:
        """Returns what is sure of a response that begins with these ids."""
        # The decoder writes U+FFFD for the first bytes of a character.
        text = self._parser.written_text(ids)[0].rstrip("\ufffd")
        _, rest = self._reasoning.split(text, self._reasoning.are_open_after(self._prompt), is_cut=True)
        # An answer's marker may begin as that of a call does.
        openings = (regex.match(rf"\s*{marker_pattern(each.opening)}", rest) for each in self._parser.format.answer)
        start = max((each.end() for each in openings if each and each[0].strip()), default=0)
        if self._call_opening and (call := self._call_opening.search(rest, start)):
            text = text[: len(text) - len(rest) + call.start()]
        while (end := self._start_of_marker(text)) < len(text):
            text = text[:end]
        return replace(self._parser.format, calls=None).read(text, self._prompt, is_cut=True)

    def finish(self, response: Response) -> None:
        """Gives out what is left of the whole response."""
        self._give(response, is_whole=True)

    def _start_of_marker(self, text: str) -> int:
        """Returns where the text ends in a marker or a stop string, or in the start of one, or else its length."""
        start = max(0, len(text) - _LONGEST_MARKER)
        found = (ending.search(text, start, partial=True) for ending in self._endings)
        return min((each.start() for each in found if each), default=len(text))

    def _give(self, response: Response, is_whole: bool = False) -> None:
        texts: dict[Part, str] = {"reasoning": response.reasoning or "", "answer": response.answer}
        for part, text in texts.items():
            # An answer loses the spaces at both its ends if a tool call follows it.
            text, given = text if is_whole else text.rstrip(), self._given[part]
            given = given if text.startswith(given) else given.lstrip()
            if text.startswith(given) and text != given:
                self._given[part] = text
                self._on_text(part, text[len(given) :])
