"""Turns documents, completions and chats into token sequences, with the ranges of their targets."""

import bisect
import copy
import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from train_entry.data.chats import Chat, Turn
from train_entry.data.columns import Arrays, counted, ragged, text_column
from train_entry.data.language_examples import Completion, Document, Example
from train_entry.data.notes import Notes
from train_entry.errors import InputError, first_line
from train_entry.models.splitting import DocumentSplitter
from train_entry.models.tokenizing import forget_last_call
from train_entry.models.tokens import Sequences, special_tokens_around
from train_entry.tasks.causal_lm.template import ChatTemplate
from train_entry.tasks.causal_lm.turns import MarkedText, marked_chat

Span = tuple[int, int]

# Encodings with offsets are many times as large as their ids, so only so many are held at once.
_TEXTS_AT_ONCE = 512
_OPENING_TOKENS = 32


@dataclass(frozen=True)
class _Sequence:
    """One row of a shard."""

    ids: Sequence[int]
    spans: list[Span]
    prompt: Sequence[int] = ()
    reference: str | None = None
    is_cut: bool = False


@dataclass(frozen=True)
class _Written:
    """A completion or a chat as text, after the tokens `before`. Without an answer, that text is the prompt."""

    before: list[int]
    marked: MarkedText
    prompt: str
    reference: str | None


def opening_length(length: int) -> int:
    """Returns how many of the first tokens of raw text are its prompt."""
    return max(1, min(_OPENING_TOKENS, length // 2))


class ExampleTokenizer:
    """Tokenizes examples into a shard. Each is tokenized whole, so its ids are those that the model meets later.

    `prompts_as_chats` and `alpaca_as_chats` say whether those go through the template, as chats always do.
    """

    def __init__(
        self, tokenizer: Any, template: ChatTemplate, max_length: int, prompts_as_chats: bool, alpaca_as_chats: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._max_length = max_length
        self._prompts_as_chats = prompts_as_chats
        self._alpaca_as_chats = alpaca_as_chats
        self._before = special_tokens_around(tokenizer)[0]
        self._splitter = DocumentSplitter(tokenizer, max_length, tokenizer.eos_token_id)
        forget_last_call(tokenizer)
        self._backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        if self._backend:
            self._backend.post_processor = None  # which would trim the spaces from the tokens' offsets
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile("|".join(map(re.escape, sorted(special))) or "(?!)")

    def shard(self, examples: list[Example], with_prompts: bool) -> Arrays:
        """Returns the columns `ids`, `target_spans` and `target_counts`, and on request those for generation.

        `target_spans` has a start and an end for each run of targets. A long document takes several rows.
        """
        notes, split = Notes(), 0
        sequences: list[_Sequence] = []
        for are_documents, alike in itertools.groupby(examples, lambda example: isinstance(example, Document)):
            group: list[Any]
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
        if with_prompts:
            shard |= _ragged("prompt_ids", [each.prompt for each in sequences])
            shard |= text_column("references", [each.reference or "" for each in sequences])
            shard["has_reference"] = np.array([each.reference is not None for each in sequences], np.uint8)
        return shard | notes.column(len(sequences))

    def _of_documents(self, documents: list[Document]) -> tuple[list[_Sequence], int]:
        self._end_of_text()
        pieces, split = self._splitter.sequences([document.text for document in documents])
        each_ids = [ids.tolist() for ids in np.split(pieces.ids, pieces.lengths.cumsum()[:-1])]
        return [_Sequence(ids, [(1, len(ids))], ids[: opening_length(len(ids))]) for ids in each_ids], split

    def _of_answers(self, examples: list[Completion | Chat], with_prompts: bool, notes: Notes) -> Iterator[_Sequence]:
        written = [self._written(example, with_prompts) for example in examples]
        try:
            encoded = self._encoded([each.marked for each in written])
            prompts = self._ids([each.prompt for each in written])
        except (TypeError, UnicodeError) as error:  # only a program can give such text, since the readers refuse it
            raise InputError(f"A text has half of a character, such as \\ud83d ({first_line(error)}).") from None
        limit = f"{self._max_length:,} tokens (data.max_length)"
        for example, text, (ids, spans), prompt in zip(examples, written, encoded, prompts, strict=True):
            problems, shift = list(text.marked.problems), len(text.before)
            ids, prompt = text.before + ids or self._filler(), text.before + prompt or self._filler()
            spans = [(max(start + shift, 1), min(end + shift, self._max_length)) for start, end in spans]
            spans = [(start, end) for start, end in spans if start < end]
            is_cut = len(ids) > self._max_length
            if example.row.is_labelled and not spans:
                cause = f"no token of the answer is within the first {limit}" if is_cut else "the row is empty"
                problems.append(f"{cause}, so the example counts for nothing in the loss.")
            elif example.row.is_labelled and is_cut:
                problems.append(f"the example is over {limit}, and its end is cut off.")
            if with_prompts and len(prompt) >= self._max_length:
                problems.append(f"the prompt fills all {limit}, and its start is left out for generation.")
                prompt = self._end_of_prompt(prompt)
            if isinstance(example, Chat) and any(self._special.search(each["content"]) for each in example.messages):
                problems.append("a turn's text spells a special token, and the model reads it as that token.")
            for problem in problems:
                notes.add(problem, example.row)
            yield _Sequence(ids[: self._max_length], spans, prompt, text.reference, is_cut)

    def _written(self, example: Completion | Chat, with_prompt: bool) -> _Written:
        if isinstance(example, Completion):
            answer = [] if example.completion is None else [Turn.of("assistant", example.completion)]
            chat = Chat(example.row, [Turn.of("user", example.prompt), *answer])
            if not self._prompts_as_chats:
                return self._joined(chat, "", with_prompt)
        else:
            chat = example
            if chat.is_alpaca and not self._alpaca_as_chats:
                return self._joined(chat, "\n", with_prompt)
        if not self._tokenizer.chat_template:
            raise chat.row.error(
                "this chat needs a chat template, and the model has none. "
                "Set model.chat_template to a .jinja file, or to a chat model whose template is to be used."
            )
        needs_prompt = with_prompt or not chat.row.is_labelled
        prompt = self._template.render(chat, chat.messages[: chat.answer_index], True) if needs_prompt else ""
        marked = marked_chat(self._template, chat) if chat.row.is_labelled else MarkedText(prompt, [])
        return _Written([], marked, prompt, _reference(chat))

    def _joined(self, chat: Chat, separator: str, with_prompt: bool) -> _Written:
        """Writes the turns one after another. The end-of-text token follows each answer, and `separator` the rest."""
        text, prompt, spans, index = "", None, [], chat.answer_index
        for number, turn in enumerate(chat.turns):
            content = turn.message["content"]
            if turn.role != "assistant":
                text += content + separator
                continue
            if number == index:
                prompt = text
            answer = content.removesuffix(self._end_of_text()) + self._end_of_text()
            spans.append((len(text), len(text) + len(answer)))
            text += answer
        prompt = text if prompt is None else prompt
        marked = MarkedText(text, spans) if chat.row.is_labelled else MarkedText(prompt, [])
        has_own_start = self._before and text.startswith(self._tokenizer.decode(self._before))
        return _Written([] if has_own_start else self._before, marked, prompt if with_prompt else "", _reference(chat))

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

    def _end_of_text(self) -> str:
        if self._tokenizer.eos_token is None:
            raise InputError("model.tokenizer: it has no end-of-text token. Set model.tokenizer_params.eos_token.")
        return str(self._tokenizer.eos_token)


def _reference(chat: Chat) -> str | None:
    """Returns the text of the last answer. A tool call has none that generated text could be compared with."""
    if (index := chat.answer_index) is None or "tool_calls" in chat.turns[index].message:
        return None
    return str(chat.turns[index].message["content"])


def _ragged(name: str, rows: Sequence[Sequence[int]]) -> Arrays:
    sequences = Sequences.from_lists(rows)
    return ragged(name, sequences.ids, sequences.lengths)
