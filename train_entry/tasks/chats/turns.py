"""Finds the assistant's turns in the text that a template makes of a chat.

The chat is rendered a second time, with a numbered mark near each end of each text. So a turn is found by its number,
whatever it says, and even if the template rewrites it once another turn follows. An assistant's turn starts where the
generation prompt would end, and ends with the template's end-of-turn token.
"""

import bisect
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from train_entry.data.language.chats import Chat, Message
from train_entry.errors import InputError
from train_entry.tasks.chats.template import TAG, ChatTemplate, shared_length

Span = tuple[int, int]
"""The start and the end of a range of characters or tokens."""

REASONING = "the reasoning of a turn"
"""How `Layout.omissions` names reasoning that is left out."""

_FIELDS = ("reasoning_content", "content")
# Templates trim a text, and look for tags at its ends. The marks stand inside of both, so that they change nothing.
_LEAD = re.compile(rf"(?:\s|{TAG})*+")
_REVERSED_TRAIL = re.compile(r"(?:\s|>[^<>\s]{1,60}<)*+")
_PRIVATE_USE = 0xF0000


@dataclass(frozen=True, slots=True)
class _Mark:
    """A mark in a turn's text, with the part of that text that lies outside of it."""

    turn: int
    field: str
    is_start: bool
    outside: str


class Layout:
    """The places of one chat's turns in its `text`. Raises `InputError` if they cannot be told with certainty."""

    def __init__(self, template: ChatTemplate, chat: Chat, as_prompt: bool = False) -> None:
        self._template = template
        self._chat = chat
        self.text = template.render(chat, chat.messages, as_prompt)
        self._ends = template.ends
        self._sign = next(sign for sign in map(chr, itertools.count(_PRIVATE_USE)) if sign not in self.text)
        """The character on both sides of a mark's number."""
        self._marks: list[_Mark] = []
        self._marked_messages = [self._with_marks(index, message) for index, message in enumerate(chat.messages)]
        text, self._places = self._without_marks(template.render(chat, self._marked_messages, as_prompt))
        if text != self.text:
            raise self._refusal("rewrites this chat in a way that hides where the assistant's turns are")
        self._found: dict[int, list[int]] = defaultdict(list)
        """The numbers of each turn's marks that the text has, in their order there."""
        for number in sorted(self._places, key=self._places.__getitem__):
            self._found[self._marks[number].turn].append(number)
        self._borders = sorted((self._outer_place(number), self._marks[number].turn) for number in self._places)
        self._openings: dict[tuple[str, str], tuple[str, int]] = {}
        """The text that opens an answer and how much of it the chat has, by the role and the end of the turn before."""
        self._drops_repeated_call = False
        last = chat.turns[-1]
        if last.role == "assistant" and not (as_prompt or self._ends.are_written):
            self.text += self._ends.call if "tool_calls" in last.message else self._ends.answer
        self._check_questions_are_written()

    @property
    def prompt(self) -> str:
        """The prompt from which the last trained turn is generated."""
        return self._answers_prompt[0]

    def problems(self, more_omissions: Sequence[str] = ()) -> list[str]:
        """Returns what the user should know about the text."""
        omissions = dict.fromkeys([*self.omissions(), *more_omissions])
        notes = [f"the chat template leaves out {what}, so the model does not see that." for what in omissions]
        return [*self._template.problems, *notes]

    def trained_spans(self) -> list[Span]:
        """Returns the range of characters of each turn that is trained."""
        turns, spans, end = self._chat.turns, [], 0
        for index, turn in enumerate(turns):
            if turn.role != "assistant":
                continue
            start = self._start(index)
            if start < end:
                raise self._refusal(f"does not set turn {index + 1} apart from the turn before it")
            end = self._end(index, start)
            names = Counter(call["function"]["name"] for call in turn.message.get("tool_calls", ()))
            if any(self.text.count(name, start, end) < count for name, count in names.items()):
                refusal = self._refusal(f"leaves out a tool call of turn {index + 1}")
                if not all(name in self.text[start:end] for name in names):
                    raise refusal
                self._template.refuse_unless_lenient(refusal)
                self._drops_repeated_call = True
            if turn.is_trained:
                spans.append((start, end))
        return spans

    @functools.cached_property
    def _answers_prompt(self) -> tuple[str, dict[int, int]]:
        return self._prompt_before(self._chat.answer_index)

    def _prompt_before(self, index: int | None) -> tuple[str, dict[int, int]]:
        """Returns the prompt from which a turn is generated, and the place in it of each mark."""
        return self._without_marks(self._template.render(self._chat, self._marked_messages[:index], as_prompt=True))

    def _with_marks(self, index: int, message: Message) -> Message:
        """Returns the message with two new marks in each of its texts."""
        marked = dict(message)
        for name in _FIELDS:
            text = message.get(name)
            # Templates ask whether these are empty.
            may_be_blank = message["role"] == "assistant" or (message["role"] == "system" and index == 0)
            if text is None or (may_be_blank and not text.strip()):
                continue
            start = _matched_length(_LEAD, text.rstrip())
            end = len(text) - _matched_length(_REVERSED_TRAIL, text[start:][::-1])
            first, second = (f"{self._sign}{len(self._marks) + offset}{self._sign}" for offset in (0, 1))
            self._marks += [_Mark(index, name, True, text[:start]), _Mark(index, name, False, text[end:])]
            marked[name] = text[:start] + first + text[start:end] + second + text[end:]
        return marked

    def _without_marks(self, marked: str) -> tuple[str, dict[int, int]]:
        """Returns the text, and the place in it of each mark that it had."""
        parts = re.split(f"{self._sign}([0-9]+){self._sign}", marked)
        places = itertools.accumulate(map(len, parts[::2]))
        return "".join(parts[::2]), dict(zip(map(int, parts[1::2]), places, strict=False))

    def _outer_place(self, number: int) -> int:
        """Returns where the text that has the mark starts or ends, as far as the template has kept it."""
        mark, place = self._marks[number], self._places[number]
        if mark.is_start:
            lead = mark.outside.lstrip()
            return place - len(lead) if self.text.endswith(lead, 0, place) else place
        trail = mark.outside.rstrip()
        return place + len(trail) if self.text.startswith(trail, place) else place

    def _start(self, index: int) -> int:
        """Returns where the model's own part of an assistant's turn starts."""
        own = self._found[index]
        before = next((turn for turn in range(index - 1, -1, -1) if self._found[turn]), None)
        if before is None:
            if not own:
                raise self._refusal(f"does not show where turn {index + 1} starts")
            return self._outer_place(own[0])
        anchor = self._found[before][-1]
        place = self._places[anchor]
        latest = self._places[own[0]] if own else len(self.text)

        def length_of(opening: str) -> int:
            return min(shared_length(self.text, place, opening), max(latest - place, 0))

        # Rendering the prompt of every turn would take quadratic time, and most turns open as an earlier one did.
        previous = self._chat.turns[index - 1]
        key = previous.role, self._marks[anchor].outside
        is_usual = before == index - 1 and previous.role != "assistant"
        if is_usual and index < len(self._chat.turns) - 1 and key in self._openings:
            opening, known_length = self._openings[key]
            if (length := length_of(opening)) in (known_length, len(opening)):
                return place + length
        prompt, places = self._answers_prompt if index == self._chat.answer_index else self._prompt_before(index)
        if anchor not in places:
            raise self._refusal(f"leaves turn {before + 1} out of the prompt for turn {index + 1}")
        opening = prompt[places[anchor] :]
        if is_usual:
            self._openings[key] = opening, length_of(opening)
        return place + length_of(opening)

    def _end(self, index: int, start: int) -> int:
        """Returns the end of the token that ends an assistant's turn."""
        turns, ends, own = self._chat.turns, self._ends, self._found[index]
        after_text = max(start, self._outer_place(own[-1])) if own else start
        following = bisect.bisect_right(self._borders, (start, index))
        others = (self._borders[at] for at in range(following, len(self._borders)))
        limit = next((place for place, turn in others if turn != index), len(self.text))
        has_calls = "tool_calls" in turns[index].message
        is_continued = index + 1 < len(turns) and turns[index + 1].role == "assistant"
        if has_calls and not is_continued:  # its arguments have no marks, and may spell the token
            for token in filter(None, (ends.call, ends.earlier)):
                if (place := self.text.rfind(token, after_text, limit)) >= 0:
                    return place + len(token)
        tokens = filter(None, (ends.answer, ends.earlier, ends.call if has_calls else None))
        places = [(self.text.find(token, after_text, limit), len(token)) for token in tokens]
        if found := [place + length for place, length in places if place >= 0]:
            return min(found)
        if after_text <= limit and not has_calls and (is_continued or ends.earlier is None):
            return after_text
        raise self._refusal(f"does not show where turn {index + 1} ends")

    def omissions(self, of_last_turn: bool = False) -> list[str]:
        """Returns what the template leaves out of the chat. A chat that loses a question or a result is refused."""
        left_out: dict[str, None] = {}
        for number, mark in enumerate(self._marks):
            if number not in self._places and not (of_last_turn and mark.turn < len(self._chat.turns) - 1):
                role = self._chat.turns[mark.turn].role
                is_reasoning = mark.field != "content" or (mark.is_start and number + 1 in self._places)
                what = REASONING if is_reasoning else "the text of an assistant's turn"
                left_out["the system prompt" if role == "system" else what] = None
        names = (str(tool["function"].get("name", "")) for tool in self._chat.tools or () if "function" in tool)
        if not (of_last_turn or all(name in self.text for name in names)):
            left_out["the descriptions of the tools"] = None
        if self._drops_repeated_call:
            left_out["a repeated call of a tool"] = None
        return list(left_out)

    def _check_questions_are_written(self) -> None:
        for number, mark in enumerate(self._marks):
            if number not in self._places and (role := self._chat.turns[mark.turn].role) in ("user", "tool"):
                raise self._refusal(f"leaves out turn {mark.turn + 1}, which has the role {role}")

    def _refusal(self, what_it_does: str) -> InputError:
        return self._chat.row.error(f"the chat template {what_it_does}. Remove the row, or set model.chat_template.")


def _matched_length(pattern: re.Pattern[str], text: str) -> int:
    return match.end() if (match := pattern.match(text)) else 0
