"""Turns sentences into token sequences in which every word has at least one token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.console import log
from train_entry.models.tokens import Sequences, Tokens, concat_ranges, special_tokens_around


@dataclass(frozen=True)
class Words:
    """A batch of packed sequences, and where the words lie among its tokens."""

    tokens: Tokens
    starts: Tensor
    """The index of each word's first token, (words,)."""
    lengths: Tensor
    """The number of tokens in each word, (words,)."""


class Windows:
    """The tokenized sentences of a split. One that is too long for the model is cut into windows, between words.

    With `add_spaces`, each word but a sentence's first is tokenized with a space before it, as in running text.
    """

    def __init__(self, tokenizer: Any, sentences: Sequence[Sequence[str]], max_length: int, add_spaces: bool) -> None:
        if add_spaces:
            sentences = [[*words[:1], *(f" {word}" for word in words[1:])] for words in sentences]
        before, after = special_tokens_around(tokenizer)
        max_tokens = max_length - len(before) - len(after)
        ids_of_word = _tokenize_words(tokenizer, sentences, max_tokens)
        all_windows: list[list[int]] = []
        window_counts, lengths, word_offsets, word_lengths = [], [], [], []
        for words in sentences:
            windows = [list(before)]
            window_offset = 0  # the tokens in the sentence's earlier windows
            for word in words:
                ids = ids_of_word[word]
                if len(windows[-1]) - len(before) + len(ids) > max_tokens:
                    window_offset += len(windows[-1]) + len(after)
                    windows.append(list(before))
                word_offsets.append(window_offset + len(windows[-1]))
                word_lengths.append(len(ids))
                windows[-1] += ids
            if not (windows[-1] or after):  # a sentence without words must still give the model a token
                windows[-1].append(tokenizer.unk_token_id or 0)
            all_windows += [window + after for window in windows]
            window_counts.append(len(windows))
            lengths.append(window_offset + len(windows[-1]) + len(after))
        if long := sum(count > 1 for count in window_counts):
            log.info("%d sentences are over %d tokens, and go through in windows.", long, max_length)

        self._windows = Sequences.from_lists(all_windows)
        self.ids = self._windows.ids
        # These have a value for each sentence.
        self.lengths = np.array(lengths)
        self._window_counts = np.array(window_counts)
        self._first_windows = np.cumsum(self._window_counts) - self._window_counts
        self._word_counts = np.array([len(words) for words in sentences])
        self._first_words = np.cumsum(self._word_counts) - self._word_counts
        # These have a value for each word. An offset counts from the first token of the word's sentence.
        self._word_offsets = np.array(word_offsets, np.int64)
        self._word_lengths = np.array(word_lengths, np.int64)

    def take(self, indices: np.ndarray) -> Words:
        """Returns the sentences at `indices` as a batch, in which each window is a sequence."""
        tokens = self._windows.take(concat_ranges(self._first_windows[indices], self._window_counts[indices]))
        word_counts, lengths = self._word_counts[indices], self.lengths[indices]
        words = concat_ranges(self._first_words[indices], word_counts)
        starts = self._word_offsets[words] + np.repeat(np.cumsum(lengths) - lengths, word_counts)
        return Words(tokens, torch.from_numpy(starts), torch.from_numpy(self._word_lengths[words]))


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


def _tokenize_words(tokenizer: Any, sentences: Sequence[Sequence[str]], max_tokens: int) -> dict[str, list[int]]:
    """Returns the ids of each distinct word: at least one, and at most `max_tokens`."""
    words = list(dict.fromkeys(word for sentence in sentences for word in sentence))
    ids = _word_ids(tokenizer, words)
    if cut := sum(len(pieces) > max_tokens for pieces in ids):
        log.warning("%d words have more than %d pieces each, and are cut.", cut, max_tokens)
    unknown = [tokenizer.unk_token_id or 0]
    return {word: pieces[:max_tokens] or unknown for word, pieces in zip(words, ids, strict=True)}
