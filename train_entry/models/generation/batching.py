"""Continuous batching: a row that ends gives its place in the KV cache to the next prompt."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from train_entry.models.generation.cache import KVCache
from train_entry.models.generation.passes import Chunk, next_logits
from train_entry.models.generation.rows import MOST_ROWS, Row
from train_entry.models.generation.search import Search

_PASS_TOKENS = {"cpu": 768, "cuda": 2048}
"""The tokens of one forward pass. More would only take more memory."""


def generate_continuously(
    model: Any,
    rows: Sequence[Row],
    search: Search,
    token_budget: int,
    on_token: Callable[[], None],
    cache: KVCache | None = None,
) -> None:
    """Fills in each row's new tokens. The cache has at most `token_budget` slots, unless one row needs more.

    `cache` is one to use in place of a new one, in which the first row may hold its first tokens already.
    """
    scheduler = Scheduler(rows, token_budget, _PASS_TOKENS[model.device.type], cache)
    while chunks := scheduler.next_pass():
        ready, logits = next_logits(model, scheduler.cache, chunks)
        if logits is not None:
            for row, token in zip(ready, search.next_tokens(logits, ready), strict=True):
                row.new.append(token)
            scheduler.finish([row for row, has_ended in zip(ready, search.have_ended(ready), strict=True) if has_ended])
        on_token()


class Scheduler:
    """Decides which tokens each pass runs. A row gets all the slots that it may need at its start, so none ever waits.

    The rows start in the order of their tokens, which puts each behind the one that it has most in common with. It
    takes that prefix from the other's slots, which the same pass or an earlier one fills.
    """

    def __init__(self, rows: Sequence[Row], token_budget: int, pass_tokens: int, cache: KVCache | None = None) -> None:
        self._waiting = deque(sorted(rows, key=lambda row: row.prompt.tobytes()))
        self._running: list[Row] = []
        self._pass_tokens = pass_tokens
        rooms = sorted((row.room for row in rows), reverse=True)
        self.cache = cache or KVCache(max(rooms[0], min(token_budget, sum(rooms[:MOST_ROWS]))))

    def next_pass(self) -> list[Chunk]:
        """Returns a token of each row that generates, and what fits of further prompts. At the end it is empty."""
        self._start_rows()
        chunks, left = [], self._pass_tokens
        for row in self._running:
            # An encoder takes its prompt whole. Rows that generate come first, since they started first.
            end = row.length if row.start_token is not None else min(row.length, row.cached + left)
            chunks.append(Chunk(row, end))
            if (left := left - chunks[-1].size) <= 0:
                break
        return chunks

    def finish(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self.cache.release(row.slots)
            self._running.remove(row)

    def _start_rows(self) -> None:
        waiting, cache = self._waiting, self.cache
        while waiting and len(self._running) < MOST_ROWS and waiting[0].room - waiting[0].cached <= cache.free:
            row = waiting.popleft()
            row.slots = np.concatenate([row.slots, cache.allocate(row.room - row.cached)])
            self._running.append(row)
            if waiting:  # the next row holds its prefix from now on, since this one may end before that starts
                waiting[0].cached = _shared_length(row.prompt, waiting[0])
                waiting[0].slots = cache.share(row.slots[: waiting[0].cached])


class KeptPrefix:
    """The KV cache of a decoder's last sequence, from which the next takes the tokens that both start with.

    It is only right as long as the model's weights stay as they are.
    """

    def __init__(self) -> None:
        self._cache = KVCache(0)
        self._ids = np.empty(0, np.int64)

    @contextlib.contextmanager
    def lent_to(self, row: Row) -> Iterator[KVCache]:
        """Gives a new row its known tokens, and keeps those that the block adds, even if that is interrupted."""
        self._ids = self._ids[: _shared_length(self._ids, row)]
        self._cache.reopen(row.room)
        row.cached = len(self._ids)
        row.slots = self._cache.allocate(row.cached)  # a lone row gets the slots in their order
        try:
            yield self._cache
        finally:
            self._ids = row.history()[: row.cached]


def _shared_length(earlier: np.ndarray, row: Row) -> int:
    """Returns the number of a row's first tokens that have the same keys and values as the `earlier` tokens."""
    if row.start_token is not None:  # an encoder's states depend on the whole prompt
        return len(row.prompt) if np.array_equal(earlier, row.prompt) else 0
    length = min(len(earlier), len(row.prompt) - 1)  # its last token must run, for the logits
    return int((earlier[:length] == row.prompt[:length]).cumprod().sum())
