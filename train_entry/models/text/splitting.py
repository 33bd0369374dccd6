"""Turns documents into token sequences. A long document is split, and nothing is dropped."""

import copy
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from train_entry.models.text.tokenizing import forget_last_call
from train_entry.models.text.tokens import Sequences, concat_ranges, positions_in, special_tokens_around
from train_entry.storage.records import digest

_CHUNK_CHARACTERS = 1_000_000


def vocabulary_digest(tokenizer: Any) -> str:
    """Returns a digest that is equal for tokenizers that give the same ids to the same tokens."""
    return digest(json.dumps(sorted(tokenizer.get_vocab().items())).encode())


class DocumentSplitter:
    """Tokenizes documents into sequences of at most `max_length` tokens. Several threads may use it at once.

    With `end_id`, that token ends each document, in place of those that the tokenizer puts after each sequence.
    """

    def __init__(self, tokenizer: Any, max_length: int, end_id: int | None = None) -> None:
        self._tokenizer = tokenizer
        self._end_id = end_id
        self._before, after = special_tokens_around(tokenizer)
        self._after = after if end_id is None else []
        self._max_tokens = max_length - len(self._before) - len(self._after)
        forget_last_call(tokenizer)
        self._backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))

    def sequences(self, texts: list[str]) -> tuple[Sequences, int]:
        """Returns the documents' sequences, and the number of documents that had to be split."""
        if self._backend:
            ids = [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            ids = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        if self._end_id is not None:
            ids = [each if each[-1:] == [self._end_id] else [*each, self._end_id] for each in ids]
        documents = Sequences.from_lists(ids)
        split = int((documents.lengths > self._max_tokens).sum())
        return _split(documents, self._before, self._after, self._max_tokens), split


def tokenize_documents(tokenizer: Any, documents: Iterable[str], max_length: int) -> Iterator[tuple[int, Sequences]]:
    """Yields the number of documents and their sequences, one chunk of documents at a time."""
    splitter = DocumentSplitter(tokenizer, max_length)

    def sequences_of(texts: list[str]) -> tuple[int, Sequences]:
        return len(texts), splitter.sequences(texts)[0]

    # Two chunks at a time: the tokenizer's own threads work on one while Python reads and converts the other.
    with ThreadPoolExecutor(2) as pool:
        previous = None
        for texts in _chunks(documents):
            current = pool.submit(sequences_of, texts)
            if previous:
                yield previous.result()
            previous = current
        if previous:
            yield previous.result()


def piece_sizes(lengths: np.ndarray, max_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each document's fewest pieces of at most `max_tokens`, (documents,), and their sizes, (pieces,).

    The pieces of a document have equal lengths, so that none is a stub without context.
    """
    counts = (lengths.astype(np.int64) + max_tokens - 1) // max_tokens
    document_lengths, piece_counts = np.repeat(lengths, counts), np.repeat(counts, counts)
    piece_numbers = positions_in(counts)
    # A document's first pieces take one token each of the remainder.
    return counts, document_lengths // piece_counts + (piece_numbers < document_lengths % piece_counts)


def _chunks(documents: Iterable[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    size = 0
    for document in documents:
        chunk.append(document)
        size += len(document) + 16
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _split(documents: Sequences, before: list[int], after: list[int], max_tokens: int) -> Sequences:
    """Splits each document into pieces of at most `max_tokens`, and puts the special tokens around each."""
    _, sizes = piece_sizes(documents.lengths, max_tokens)
    lengths = sizes + len(before) + len(after)
    starts = lengths.cumsum() - lengths
    ids = np.empty(lengths.sum(), np.int32)
    ids[concat_ranges(starts + len(before), sizes)] = documents.ids
    for offset, token in enumerate(before):
        ids[starts + offset] = token
    for offset, token in enumerate(after):
        ids[starts + len(before) + sizes + offset] = token
    return Sequences(ids, lengths.astype(np.int32))
