"""Documents as token sequences. A long one is split, and nothing is dropped."""

import copy
import itertools
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from train_entry.models.tokens import Sequences, spans, special_tokens_around
from train_entry.storage.records import digest

_CHARACTERS_AT_ONCE = 1_000_000


def vocabulary_digest(tokenizer: Any) -> str:
    return digest(json.dumps(sorted(tokenizer.get_vocab().items())).encode())


def tokenize_documents(tokenizer: Any, documents: Iterable[str], max_length: int) -> Iterator[tuple[int, Sequences]]:
    """Streams, giving the count of documents and their sequences, lot by lot."""
    before, after = special_tokens_around(tokenizer)
    backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
    if backend:
        backend.no_truncation()
        backend.no_padding()

    def sequences_of(texts: list[str]) -> tuple[int, Sequences]:
        if backend:
            ids = [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            ids = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return len(texts), _split(Sequences.of(ids), before, after, max_length - len(before) - len(after))

    # Two lots at a time: the tokenizer's own threads work on one while Python reads and converts the other.
    with ThreadPoolExecutor(2) as pool:
        pending = (pool.submit(sequences_of, texts) for texts in _lots(documents))
        for current, _ in itertools.pairwise(itertools.chain(pending, [None])):
            assert current
            yield current.result()


def _lots(documents: Iterable[str]) -> Iterator[list[str]]:
    lot: list[str] = []
    size = 0
    for document in documents:
        lot.append(document)
        size += len(document) + 16
        if size >= _CHARACTERS_AT_ONCE:
            yield lot
            lot, size = [], 0
    if lot:
        yield lot


def _split(documents: Sequences, before: list[int], after: list[int], room: int) -> Sequences:
    """Into the fewest pieces, of equal length, so that no piece is a stub without context."""
    counts = -(-documents.lengths.astype(np.int64) // room)
    whole, parts = np.repeat(documents.lengths, counts), np.repeat(counts, counts)
    sizes = whole // parts + (spans(np.zeros_like(counts), counts) < whole % parts)
    lengths = sizes + len(before) + len(after)
    starts = lengths.cumsum() - lengths
    ids = np.empty(lengths.sum(), np.int32)
    ids[spans(starts + len(before), sizes)] = documents.ids
    for offset, token in enumerate(before):
        ids[starts + offset] = token
    for offset, token in enumerate(after):
        ids[starts + len(before) + sizes + offset] = token
    return Sequences(ids, lengths.astype(np.int32))
