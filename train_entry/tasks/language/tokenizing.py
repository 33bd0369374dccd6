"""Turns documents, completions and chats into token sequences, with the ranges of their targets."""

import bisect
import copy
import dataclasses
import itertools
import json
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from train_entry.data.encoded.columns import Arrays, counted, ragged, text_column
from train_entry.data.encoded.notes import Notes
from train_entry.data.language.chats import Chat
from train_entry.data.language.examples import Completion, Document
from train_entry.errors import InputError, first_line
from train_entry.models.text.splitting import DocumentSplitter
from train_entry.models.text.tokenizing import forget_last_call
from train_entry.models.text.tokens import Sequences
from train_entry.tasks.causal_lm.revisions import is_read_differently, is_scored_differently
from train_entry.tasks.chats.answers import WrittenChat
from train_entry.tasks.chats.responses import CHANGED_BY_TOKENIZER, ResponseParser, special_token_pattern
from train_entry.tasks.chats.turns import MarkedText
from train_entry.tasks.chats.writing import ExampleWriter, Written

Span = tuple[int, int]

# Encodings with offsets are many times as large as their ids, so only so many are held at once.
_TEXTS_AT_ONCE = 512
_OPENING_TOKENS = 32
_SPLIT_TOKEN = (
    "the prompt ends within a token of the joined text, so generation starts from other tokens than training has. "
    "If it ends with a space, move that to the start of the completion."
)
_UNREADABLE_CALL = (
    "a tool call cannot be read back from the text that the chat template makes of it, "
    "so it is compared and predicted as that text."
)


@dataclass(frozen=True)
class _Sequence:
    """One row of a shard."""

    ids: Sequence[int]
    spans: list[Span]
    prompt: Sequence[int] = ()
    reference: str | None = None
    is_cut: bool = False
    tools: str = ""
    """The descriptions of the tools, as JSON."""
    is_revised: bool = False
    """Whether version 2 of the rules decides its tokens or its targets."""
    is_parsed: bool = False
    """Whether its reference is anything but a plain answer."""


def opening_length(length: int) -> int:
    """Returns how many of the first tokens of raw text are its prompt."""
    return max(1, min(_OPENING_TOKENS, length // 2))


class ExampleTokenizer:
    """Tokenizes examples into a shard. Each is tokenized whole, so its ids are those that the model meets later."""

    def __init__(self, tokenizer: Any, writer: ExampleWriter, parser: ResponseParser, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._writer = writer
        self._parser = parser
        self._max_length = max_length
        self._splitter = DocumentSplitter(tokenizer, max_length, tokenizer.eos_token_id)
        forget_last_call(tokenizer)
        self._backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        if self._backend:
            self._backend.post_processor = None  # which would trim the spaces from the tokens' offsets
        self._special = special_token_pattern(tokenizer)

    def shard(self, examples: list[Any], with_prompts: bool) -> Arrays:
        """Returns the columns `ids`, `target_spans` and `target_counts`, and on request those for generation.

        `target_spans` has a start and an end for each run of targets. A long document takes several rows.
        """
        notes, split = Notes(), 0
        sequences: list[_Sequence] = []
        for are_documents, alike in itertools.groupby(examples, lambda example: isinstance(example, Document)):
            while group := list(itertools.islice(alike, _TEXTS_AT_ONCE)):
                if are_documents:
                    pieces, count = self._of_documents(group)
                    sequences += pieces
                    split += count
                else:
                    sequences += self._of_answers(group, with_prompts, notes)
        counts = [sum(end - start for start, end in each.spans) for each in sequences]
        shard = _ragged("ids", [each.ids for each in sequences]) | {"target_counts": np.array(counts, np.int32)}
        shard |= _ragged("target_spans", [list(itertools.chain(*each.spans)) for each in sequences])
        shard |= counted("cut", sum(each.is_cut for each in sequences)) | counted("split", split)
        shard |= counted("revised", sum(each.is_revised for each in sequences))
        if with_prompts:
            shard |= _ragged("prompt_ids", [each.prompt for each in sequences])
            shard |= text_column("references", [each.reference or "" for each in sequences])
            shard |= text_column("tools", [each.tools for each in sequences])
            shard |= counted("parsed", sum(each.is_parsed for each in sequences))
            shard["has_reference"] = np.array([each.reference is not None for each in sequences], np.uint8)
        return shard | notes.column(len(sequences))

    def _of_documents(self, documents: list[Document]) -> tuple[list[_Sequence], int]:
        self._writer.end_of_text()
        pieces, split = self._splitter.sequences([document.text for document in documents])
        each_ids = [ids.tolist() for ids in np.split(pieces.ids, pieces.lengths.cumsum()[:-1])]
        return [_Sequence(ids, [(1, len(ids))], ids[: opening_length(len(ids))]) for ids in each_ids], split

    def _of_answers(self, examples: list[Completion | Chat], with_prompts: bool, notes: Notes) -> Iterator[_Sequence]:
        written = list(map(self._writer.write, examples))
        try:
            encoded = self._encoded([each.text.marked for each in written])
            prompts = self._ids([each.text.prompt for each in written])
        except (TypeError, UnicodeError) as error:  # only a program can give such text, since the readers refuse it
            raise InputError(f"A text has half of a character, such as \\ud83d ({first_line(error)}).") from None
        for example, each, (ids, spans), prompt in zip(examples, written, encoded, prompts, strict=True):
            problems, is_fitted = list(each.text.marked.problems), each.text.is_fitted
            if spans and ids[: len(prompt)] != prompt:
                if each.has_template:
                    (ids, spans), is_fitted = self._with_answer_apart(each.text, prompt, spans), True
                else:
                    problems.append(_SPLIT_TOKEN)
            if spans:
                problems += self._scoring_problems(each, ids[spans[-1][0] : spans[-1][1]], prompt)
            if isinstance(example, Chat) and any(self._special.search(turn["content"]) for turn in example.messages):
                problems.append("a turn's text spells a special token, and the model reads it as that token.")
            sequence = self._within_limit(each, ids, spans, prompt, with_prompts, problems)
            for problem in problems:
                notes.add(problem, example.row)
            yield dataclasses.replace(
                sequence,
                tools=json.dumps(each.chat.tools) if with_prompts and each.chat.tools else "",
                is_revised=is_fitted or is_read_differently(example, each, self._writer.template),
                is_parsed=with_prompts and is_scored_differently(each, prompt, self._parser),
            )

    def _within_limit(
        self,
        written: Written,
        ids: list[int],
        spans: list[Span],
        prompt: list[int],
        with_prompt: bool,
        problems: list[str],
    ) -> _Sequence:
        """Returns an example's sequence, cut to the limit, and adds to `problems` what that costs."""
        limit, shift = f"{self._max_length:,} tokens (data.max_length)", len(written.before)
        ids, prompt = written.before + ids or self._filler(), written.before + prompt or self._filler()
        spans = [(max(start + shift, 1), min(end + shift, self._max_length)) for start, end in spans]
        spans = [(start, end) for start, end in spans if start < end]
        is_cut, is_labelled = len(ids) > self._max_length, written.chat.row.is_labelled
        if is_labelled and not spans:
            cause = f"no token of the answer is within the first {limit}" if is_cut else "the row is empty"
            problems.append(f"{cause}, so the example counts for nothing in the loss.")
        elif is_labelled and is_cut:
            problems.append(f"the example is over {limit}, and its end is cut off.")
        if with_prompt and len(prompt) >= self._max_length:
            problems.append(f"the prompt fills all {limit}, and its start is left out for generation.")
            prompt = self._end_of_prompt(prompt)
        return _Sequence(ids[: self._max_length], spans, prompt if with_prompt else (), written.text.reference, is_cut)

    def _with_answer_apart(
        self, text: WrittenChat, prompt: list[int], spans: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """Tokenizes the answer by itself, where a token of the whole text would lie across the end of the prompt.

        Qwen's prompt ends with a line break, and an answer without reasoning starts with another.
        """
        whole, border, end = text.marked.text, len(text.prompt), text.marked.spans[-1][1]
        ((ids, [(_, length)]),) = self._encoded([MarkedText(whole[border:], [(0, end - border)])])
        return prompt + ids, [*spans[:-1], (len(prompt), len(prompt) + length)]

    def _scoring_problems(self, written: Written, answer_ids: list[int], prompt: list[int]) -> list[str]:
        """Returns what keeps a model that writes an answer's tokens from being read as giving that answer."""
        reference, chat, problems = written.text.reference or "", written.chat, []
        if not self._parser.survives_tokenizer(reference, answer_ids, prompt):
            problems.append(CHANGED_BY_TOKENIZER)
        calls = chat.messages[chat.answer_index or 0].get("tool_calls")
        if calls and len(self._parser.parse_reference(reference, prompt).tool_calls) < len(calls):
            problems.append(_UNREADABLE_CALL)
        return problems

    def _encoded(self, texts: list[MarkedText]) -> list[tuple[list[int], list[Span]]]:
        """Returns each text's ids, and the ranges of the tokens that have a character in one of its spans."""
        if not self._backend:
            return list(map(self._encoded_without_offsets, texts))
        result = []
        encodings = self._backend.encode_batch([each.text for each in texts], add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            offsets, spans, last = encoding.offsets, [], 0
            for start, end in text.spans:
                first = bisect.bisect_right(offsets, start, lo=last, key=operator.itemgetter(1))
                last = bisect.bisect_left(offsets, end, lo=first, key=operator.itemgetter(0))
                spans.append((first, last))
            result.append((encoding.ids, spans))
        return result

    def _encoded_without_offsets(self, text: MarkedText) -> tuple[list[int], list[Span]]:
        """A tokenizer that is written in Python tells no offsets, so the text before each border is tokenized."""
        ids, *prefixes = self._ids([text.text, *(text.text[:border] for span in text.spans for border in span)])
        borders = [sum(itertools.takewhile(bool, map(operator.eq, ids, prefix))) for prefix in prefixes]
        return ids, list(zip(borders[::2], borders[1::2], strict=True))

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if self._backend:
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return list(self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    def _end_of_prompt(self, prompt: list[int]) -> list[int]:
        """Returns as much of a prompt's end as leaves a quarter of the limit for the answer."""
        start = prompt[:1] if prompt[0] == self._tokenizer.bos_token_id else []
        return start + prompt[len(start) - self._max_length * 3 // 4 :]

    def _filler(self) -> list[int]:
        """Returns what stands for an empty text, since a model needs something."""
        known = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)
        return [next((id_ for id_ in known if id_ is not None), 0)]


def _ragged(name: str, rows: Sequence[Sequence[int]]) -> Arrays:
    sequences = Sequences.from_lists(rows)
    return ragged(name, sequences.ids, sequences.lengths)
