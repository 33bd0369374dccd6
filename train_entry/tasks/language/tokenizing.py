"""Turns documents, completions and chats into token sequences, with the ranges of their targets."""

import bisect
import copy
import functools
import itertools
import json
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from train_entry.data.encoded import Arrays, Notes, counted, text_column
from train_entry.data.language.chats import Chat
from train_entry.data.language.examples import Document
from train_entry.errors import InputError, first_line
from train_entry.models.text.splitting import DocumentSplitter
from train_entry.models.text.tokenizing import forget_last_call
from train_entry.models.text.tokens import id_column, special_tokens_around
from train_entry.tasks.chats.format import ChatFormat
from train_entry.tasks.chats.responses import CHANGED_BY_TOKENIZER
from train_entry.tasks.chats.tool_calls import Tools
from train_entry.tasks.chats.turns import Span
from train_entry.tasks.chats.writing import WrittenChat, end_of_text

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
class TokenizedExample:
    """An example, or a piece of a document, within the length limit."""

    ids: list[int]
    spans: list[Span]
    """The ranges of the targets among `ids`."""
    prompt: list[int]
    """The ids to generate from, if they were asked for."""
    reference: str | None = None
    tools: Tools = ()
    is_cut: bool = False
    problems: Sequence[str] = ()
    """What the user should know about the example."""


def opening_length(length: int) -> int:
    """Returns how many of the first tokens of raw text are its prompt."""
    return max(1, min(_OPENING_TOKENS, length // 2))


class ExampleTokenizer:
    """Tokenizes examples. Each is tokenized whole, so its ids are those that the model meets later."""

    def __init__(self, chat_format: ChatFormat, max_length: int) -> None:
        self._format = chat_format
        self._tokenizer = tokenizer = chat_format.tokenizer
        self._max_length = max_length
        self._start_ids = special_tokens_around(tokenizer)[0]
        self._start_text = tokenizer.decode(self._start_ids)
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special_token = re.compile("|".join(map(re.escape, sorted(special))) or "(?!)")

    def tokenize(self, chats: Sequence[Chat], with_prompts: bool = False) -> list[TokenizedExample]:
        """Returns each chat's ids and targets, and on request the prompt for its last trained answer."""
        written = list(map(self._format.write, chats))
        try:
            encoded = self._encode([each.text for each in written], [each.spans for each in written])
            # Only by tokenizing a prompt alone can we tell that training has the ids that generation starts from.
            prompts = self._ids([each.prompt for each in written])
        except (TypeError, UnicodeError) as error:  # only a program can give such text, since the readers refuse it
            raise InputError(f"A text has half of a character, such as \\ud83d ({first_line(error)}).") from None
        results = []
        for chat, each, (ids, spans), prompt in zip(chats, written, encoded, prompts, strict=True):
            problems = list(each.problems)
            if spans and ids[: len(prompt)] != prompt:
                if each.has_template:
                    ids, spans = self._with_answer_apart(each, prompt, spans)
                else:
                    problems.append(_SPLIT_TOKEN)
            if spans:
                problems += self._scoring_problems(each, ids[spans[-1][0] : spans[-1][1]], prompt)
            contents = (message["content"] for message in chat.messages)
            if chat.kind != "prompt" and any(map(self._special_token.search, contents)):
                problems.append("a turn's text spells a special token, and the model reads it as that token.")
            results.append(self._within_limit(each, ids, spans, prompt if with_prompts else None, problems))
        return results

    def shard(self, examples: list[Any], with_prompts: bool) -> Arrays:
        """Returns the columns `ids`, `target_spans` and `target_counts`, and on request those for generation.

        `target_spans` has a start and an end for each run of targets. A long document takes several rows.
        """
        notes, split = Notes(), 0
        rows: list[TokenizedExample] = []
        for are_documents, alike in itertools.groupby(examples, lambda example: isinstance(example, Document)):
            while group := list(itertools.islice(alike, _TEXTS_AT_ONCE)):
                if are_documents:
                    pieces, count = self._split_documents(group)
                    rows += pieces
                    split += count
                    continue
                for example, row in zip(group, self.tokenize(group, with_prompts), strict=True):
                    rows.append(row)
                    for problem in row.problems:
                        notes.add(problem, example.row)
        counts = [sum(end - start for start, end in row.spans) for row in rows]
        shard = id_column("ids", [row.ids for row in rows]) | {"target_counts": np.array(counts, np.int32)}
        shard |= id_column("target_spans", [list(itertools.chain(*row.spans)) for row in rows])
        shard |= counted("cut", sum(row.is_cut for row in rows)) | counted("split", split)
        if with_prompts:
            shard |= id_column("prompt_ids", [row.prompt for row in rows])
            texts = [json.dumps([row.reference, row.tools], ensure_ascii=False) for row in rows]
            shard |= text_column("references_and_tools", texts)
        return shard | notes.column(len(rows))

    @functools.cached_property
    def _splitter(self) -> DocumentSplitter:
        end_of_text(self._tokenizer)  # refuses a tokenizer that has none
        return DocumentSplitter(self._tokenizer, self._max_length, self._tokenizer.eos_token_id)

    @functools.cached_property
    def _backend(self) -> Any:
        """A copy of the tokenizer's Rust backend, or None for a tokenizer that is written in Python."""
        forget_last_call(self._tokenizer)
        backend = copy.deepcopy(getattr(self._tokenizer, "backend_tokenizer", None))
        if backend:
            backend.post_processor = None  # which would trim the spaces from the tokens' offsets
        return backend

    def _split_documents(self, documents: list[Document]) -> tuple[list[TokenizedExample], int]:
        """Returns the pieces of the documents, and the number of documents that took more than one."""
        pieces, split = self._splitter.sequences([document.text for document in documents])
        each_ids = [ids.tolist() for ids in np.split(pieces.ids, pieces.lengths.cumsum()[:-1])]
        return [TokenizedExample(ids, [(1, len(ids))], ids[: opening_length(len(ids))]) for ids in each_ids], split

    def _within_limit(
        self, written: WrittenChat, ids: list[int], spans: list[Span], prompt: list[int] | None, problems: list[str]
    ) -> TokenizedExample:
        """Returns an example with its start tokens and cut to the limit, and adds to `problems` what that costs."""
        has_own_start = written.has_template or written.text.startswith(self._start_text)
        start_ids = [] if has_own_start else self._start_ids
        limit, shift = f"{self._max_length:,} tokens (data.max_length)", len(start_ids)
        ids = start_ids + ids or self._filler()
        spans = [(max(start + shift, 1), min(end + shift, self._max_length)) for start, end in spans]
        spans = [(start, end) for start, end in spans if start < end]
        is_cut, chat = len(ids) > self._max_length, written.chat
        if chat.row.is_labelled and not spans:
            cause = f"no token of the answer is within the first {limit}" if is_cut else "the row is empty"
            problems.append(f"{cause}, so the example counts for nothing in the loss.")
        elif chat.row.is_labelled and is_cut:
            problems.append(f"the example is over {limit}, and its end is cut off.")
        prompt = [] if prompt is None else start_ids + prompt or self._filler()
        if len(prompt) >= self._max_length:
            problems.append(f"the prompt fills all {limit}, and its start is left out for generation.")
            prompt = self._end_of_prompt(prompt)
        ids, tools = ids[: self._max_length], chat.tools or ()
        return TokenizedExample(ids, spans, prompt, written.reference, tools, is_cut, problems)

    def _with_answer_apart(
        self, written: WrittenChat, prompt: list[int], spans: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """Tokenizes the answer by itself, where a token of the whole text would lie across the end of the prompt.

        Qwen's prompt ends with a line break, and an answer without reasoning starts with another.
        """
        border, end = len(written.prompt), written.spans[-1][1]
        ((ids, [(_, length)]),) = self._encode([written.text[border:]], [[(0, end - border)]])
        return prompt + ids, [*spans[:-1], (len(prompt), len(prompt) + length)]

    def _scoring_problems(self, written: WrittenChat, answer_ids: list[int], prompt: list[int]) -> list[str]:
        """Returns what keeps a model that writes an answer's tokens from being read as giving that answer."""
        reference, chat, parser, problems = written.reference or "", written.chat, self._format.parser, []
        if not parser.survives_tokenizer(reference, answer_ids, prompt):
            problems.append(CHANGED_BY_TOKENIZER)
        calls = chat.messages[chat.answer_index or 0].get("tool_calls")
        if calls and len(parser.parse_text(reference, prompt).tool_calls) < len(calls):
            problems.append(_UNREADABLE_CALL)
        return problems

    def _encode(self, texts: list[str], each_spans: list[list[Span]]) -> list[tuple[list[int], list[Span]]]:
        """Returns each text's ids, and the ranges of the tokens that have a character in one of its spans."""
        if not self._backend:
            return list(map(self._encode_without_offsets, texts, each_spans))
        result = []
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for spans, encoding in zip(each_spans, encodings, strict=True):
            offsets, token_spans, last = encoding.offsets, [], 0
            for start, end in spans:
                first = bisect.bisect_right(offsets, start, lo=last, key=operator.itemgetter(1))
                last = bisect.bisect_left(offsets, end, lo=first, key=operator.itemgetter(0))
                token_spans.append((first, last))
            result.append((encoding.ids, token_spans))
        return result

    def _encode_without_offsets(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """Finds the ranges by tokenizing the text before each border, since a Python tokenizer tells no offsets."""
        ids, *prefixes = self._ids([text, *(text[:border] for span in spans for border in span)])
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
        """Returns the ids that stand for an empty text, since a model needs a token."""
        known = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)
        return [next((id_ for id_ in known if id_ is not None), 0)]
