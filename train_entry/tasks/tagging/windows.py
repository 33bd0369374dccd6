"""Sentences as token sequences in which every word has at least one piece."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.console import log
from train_entry.models.tokens import Sequences, Tokens, spans, special_tokens_around


@dataclass(frozen=True)
class Words:
    """A batch."""

    tokens: Tokens
    first: Tensor
    """Each word's first piece, among all the tokens."""
    pieces: Tensor
    """How many it has."""


class Windows:
    """A sentence that is too long for the model goes through in several windows, cut between words.

    With `add_spaces`, each word but a sentence's first is tokenized with a space before it, as in running text.
    """

    def __init__(self, tokenizer: Any, sentences: Sequence[Sequence[str]], max_length: int, add_spaces: bool) -> None:
        if add_spaces:
            sentences = [[*words[:1], *(f" {word}" for word in words[1:])] for words in sentences]
        before, after = special_tokens_around(tokenizer)
        room = max_length - len(before) - len(after)
        pieces_of = _pieces(tokenizer, sentences, room)
        windows: list[list[int]] = []
        window_counts, lengths, firsts, sizes = [], [], [], []
        for words in sentences:
            own, done = [list(before)], 0
            for pieces in map(pieces_of.__getitem__, words):
                if len(own[-1]) - len(before) + len(pieces) > room:
                    done += len(own[-1]) + len(after)
                    own.append(list(before))
                firsts.append(done + len(own[-1]))
                sizes.append(len(pieces))
                own[-1] += pieces
            if not (own[-1] or after):  # a sentence without words must still give the model a token
                own[-1].append(tokenizer.unk_token_id or 0)
            windows += [window + after for window in own]
            window_counts.append(len(own))
            lengths.append(done + len(own[-1]) + len(after))
        if long := sum(count > 1 for count in window_counts):
            log.info("%d sentences are over %d tokens, and go through in windows.", long, max_length)
        self.lengths = np.array(lengths)
        self._sequences = Sequences.of(windows)
        self.ids = self._sequences.ids
        self._windows, self._words = np.array(window_counts), np.array([len(words) for words in sentences])
        self._window_starts, self._word_starts = (np.cumsum(n) - n for n in (self._windows, self._words))
        self._firsts, self._sizes = np.array(firsts, np.int64), np.array(sizes, np.int64)

    def take(self, indices: np.ndarray) -> Words:
        tokens = self._sequences.take(spans(self._window_starts[indices], self._windows[indices]))
        words, lengths = spans(self._word_starts[indices], self._words[indices]), self.lengths[indices]
        first = self._firsts[words] + np.repeat(np.cumsum(lengths) - lengths, self._words[indices])
        return Words(tokens, torch.from_numpy(first), torch.from_numpy(self._sizes[words]))


def drops_spaces(tokenizer: Any) -> bool:
    """Tells whether a word alone lacks the leading space that its pieces have in running text.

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


def _pieces(tokenizer: Any, sentences: Sequence[Sequence[str]], room: int) -> dict[str, list[int]]:
    words = list(dict.fromkeys(word for sentence in sentences for word in sentence))
    ids = _word_ids(tokenizer, words)
    if cut := sum(len(pieces) > room for pieces in ids):
        log.warning("%d words have more than %d pieces each, and are cut.", cut, room)
    unknown = [tokenizer.unk_token_id or 0]
    return {word: pieces[:room] or unknown for word, pieces in zip(words, ids, strict=True)}
