"""Turns sentences into token sequences in which every word has at least one token."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from train_entry.data.encoded import Arrays, Table, counted, ragged
from train_entry.models.text.tokens import Sequences, Tokens, concat_ranges, special_tokens_around

_MOST_KNOWN_WORDS = 100_000


@dataclass(frozen=True)
class Words:
    """A batch of packed sequences, and where the words lie among its tokens."""

    tokens: Tokens
    starts: np.ndarray
    """The index of each word's first token, (words,)."""
    lengths: np.ndarray
    """The number of tokens in each word, (words,)."""

    def parts(self, most_tokens: int) -> Iterator["Words"]:
        """Yields the batch in runs of whole windows, so that a text of any length fits in memory."""
        for tokens, first in self.tokens.parts(most_tokens):
            is_inside = (first <= self.starts) & (self.starts < first + len(tokens.ids))
            yield Words(tokens, self.starts[is_inside] - first, self.lengths[is_inside])


class WordTokenizer:
    """Tokenizes sentences word by word. One that is too long for the model is cut into windows, between words.

    With `add_spaces`, each word but a sentence's first is tokenized with a space before it, as in running text.
    """

    def __init__(self, tokenizer: Any, max_length: int, add_spaces: bool) -> None:
        self._tokenizer = tokenizer
        self._add_spaces = add_spaces
        self._before, self._after = special_tokens_around(tokenizer)
        self._max_tokens = max_length - len(self._before) - len(self._after)
        self._unknown = tokenizer.unk_token_id or 0
        self._known: dict[str, list[int]] = {}

    def windows(self, sentences: Sequence[Sequence[str]]) -> Arrays:
        """Returns a shard with each sentence's `ids` and `window_lengths`, and its `word_starts` and `word_lengths`.

        A word's start counts from the first token of its sentence.
        """
        if self._add_spaces:
            sentences = [[*words[:1], *(f" {word}" for word in words[1:])] for words in sentences]
        pieces = Sequences.from_lists(self._pieces(list(itertools.chain.from_iterable(sentences))))
        word_lengths = np.minimum(pieces.lengths, self._max_tokens).astype(np.int64)
        word_ids = pieces.ids[concat_ranges(np.cumsum(pieces.lengths) - pieces.lengths, word_lengths)]
        word_counts = np.fromiter(map(len, sentences), np.int64, len(sentences))
        first_words, tokens_before = np.cumsum(word_counts) - word_counts, np.append(0, np.cumsum(word_lengths))

        # The windows' first words, and the number of windows in each sentence.
        is_long = tokens_before[first_words + word_counts] - tokens_before[first_words] > self._max_tokens
        breaks, window_counts = [], np.ones(len(sentences), np.int64)
        for sentence in np.flatnonzero(is_long).tolist():
            word, end = first_words[sentence], first_words[sentence] + word_counts[sentence]
            while (word := np.searchsorted(tokens_before, tokens_before[word] + self._max_tokens, "right") - 1) < end:
                breaks.append(word)
                window_counts[sentence] += 1
        window_words = np.sort(np.append(first_words, np.array(breaks, np.int64)))
        sizes = np.diff(tokens_before[np.append(window_words, len(word_lengths))])

        # A sentence without words must still give the model a token.
        window_lengths = np.maximum(sizes + len(self._before) + len(self._after), 1)
        window_starts = np.cumsum(window_lengths) - window_lengths
        ids = np.full(window_lengths.sum(), self._unknown, np.int64)
        positions = concat_ranges(window_starts + len(self._before), sizes)
        ids[positions] = word_ids
        for offset, token in enumerate(self._before):
            ids[window_starts + offset] = token
        for offset, token in enumerate(self._after):
            ids[window_starts + len(self._before) + sizes + offset] = token

        sentence_starts = window_starts[np.cumsum(window_counts) - window_counts]
        word_starts = positions[tokens_before[:-1]] - np.repeat(sentence_starts, word_counts)
        return {
            **ragged("ids", ids, np.diff(np.append(sentence_starts, len(ids)))),
            **ragged("window_lengths", window_lengths, window_counts),
            **ragged("word_starts", word_starts, word_counts),
            **ragged("word_lengths", word_lengths, word_counts),
            **counted("split", int(is_long.sum())),
            **counted("cut", int((pieces.lengths > self._max_tokens).sum())),
        }

    def _pieces(self, words: list[str]) -> list[list[int]]:
        """Returns each word's ids, of which it has at least one."""
        if len(self._known) > _MOST_KNOWN_WORDS:
            self._known = dict(itertools.islice(self._known.items(), _MOST_KNOWN_WORDS // 2))
        new = [word for word in dict.fromkeys(words) if word not in self._known]
        for word, ids in zip(new, _word_ids(self._tokenizer, new), strict=True):
            self._known[word] = ids or [self._unknown]
        return list(map(self._known.__getitem__, words))


def take_words(table: Table, indices: np.ndarray) -> Words:
    """Returns the sentences at `indices` as a batch, in which each window is a sequence."""
    tokens = Tokens(torch.from_numpy(table["ids"].take(indices)), table["window_lengths"].take(indices))
    word_counts, lengths = table["word_starts"].lengths[indices], table["ids"].lengths[indices]
    starts = table["word_starts"].take(indices) + np.repeat(np.cumsum(lengths) - lengths, word_counts)
    return Words(tokens, starts, table["word_lengths"].take(indices))


def drops_spaces(tokenizer: Any) -> bool:
    """Tells whether a word alone lacks the leading space that its tokens have in running text.

    Some byte-level tokenizers, such as ModernBERT's, accept `add_prefix_space` and ignore it.
    """
    first, running = tokenizer(["the", "the cat"], add_special_tokens=False)["input_ids"]
    bare, spaced = _word_ids(tokenizer, ["cat", " cat"])
    return bool(first + bare != running and first + spaced == running)


def _word_ids(tokenizer: Any, words: list[str]) -> list[list[int]]:
    if not words:
        return []
    encoded = tokenizer([[word] for word in words], is_split_into_words=True, add_special_tokens=False, verbose=False)
    return list(encoded["input_ids"])
