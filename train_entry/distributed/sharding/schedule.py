"""Orders the gathers and reductions of a sharded model's blocks, so that all ranks start the same collectives.

One rank may have no batch, another may need more passes for its own, and generations end at different tokens. So the
ranks agree on each pass in one small all-reduce on the host: its direction, the blocks that any of them expects to use,
and those whose gradients all can send. Every rank then goes through that whole pass, and serves the blocks that it does
not use. A rank that needs a block which is not ahead in the pass finishes the pass, and asks for another.

A block is known here by its position in the model.
"""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Protocol

from train_entry.distributed.ranks import Ranks
from train_entry.distributed.sharding.unit import Unit


class Reductions(Protocol):
    """The sums of the blocks' gradients, which start between the gathers of a backward pass."""

    def offer(self, first: int) -> Sequence[int]:
        """Returns the blocks whose gradients will be complete when a backward pass from `first` leaves them."""

    def send(self, block: int) -> None:
        """Starts the reduction of a block that all ranks have offered."""


class Schedule:
    """Runs the passes of the ranks that hold one copy of the model. It keeps one block whole, and gathers the next."""

    def __init__(self, blocks: Sequence[Unit], shards: Ranks) -> None:
        self.blocks = blocks
        self.reductions: Reductions | None = None
        self._shards = shards
        self._forecast = Forecast(len(blocks))
        self._current: int | None = None
        self._to_gather: deque[int] = deque()
        """The blocks that lie ahead in this pass. The gather of the first has been started."""
        self._to_reduce: deque[int] = deque()

    def advance_to(self, block: int, is_backward: bool) -> None:
        """Makes a block whole, and frees the last one."""
        self._forecast.record(block, is_backward)
        while block != self._current:
            if block in self._to_gather:
                self._advance()
                continue
            self.finish_pass()
            if is_backward:
                offered = self.reductions.offer(block) if self.reductions else ()
                # If the pass lacked a block, finishing it early would send the offered gradients incomplete.
                on_the_way = range(min(offered, default=block), block)
                self._agree(backward=self._forecast.expected().union(on_the_way), offered=offered)
            else:
                self._agree(forward=self._forecast.expected())

    def finish_pass(self) -> None:
        """Takes part in what is left of the pass, and frees its blocks."""
        while self._to_gather or self._current is not None or self._to_reduce:
            self._advance()

    def serve_others(self) -> None:
        """Takes part in the other ranks' passes until none of them asks for one."""
        self.finish_pass()
        while self.serve_pass():
            pass

    def serve_pass(self, offered: Sequence[int] = ()) -> bool:
        """Takes part in one pass without using a block, after `finish_pass`. Returns whether there was any."""
        self._agree(offered=offered)
        has_work = bool(self._to_gather or self._to_reduce)
        self.finish_pass()
        return has_work

    def _agree(
        self, forward: Collection[int] = (), backward: Collection[int] = (), offered: Collection[int] = ()
    ) -> None:
        """Begins the next pass. A forward pass goes first, so that the ranks make their backward passes together."""
        blocks = range(len(self.blocks))
        own = [vote for block in blocks for vote in (block in forward, block in backward, block not in offered)]
        votes = self._shards.all_reduce_numbers(own)
        in_forward, in_backward, held_back = votes[0::3], votes[1::3], votes[2::3]
        self._to_gather = deque(block for block in blocks if in_forward[block])
        if not self._to_gather:
            self._to_gather = deque(block for block in reversed(blocks) if in_backward[block])
            self._to_reduce = deque(block for block in reversed(blocks) if not held_back[block])
        self._prefetch()

    def _advance(self) -> None:
        """Leaves the current block for the next, or ends the pass.

        The computation waits for gathers and not for reductions, so the next gather is started first.
        """
        if self._current is not None:
            self.blocks[self._current].free()
        self._current = self._to_gather.popleft() if self._to_gather else None
        self._prefetch()
        while self._to_reduce and (self._current is None or self._to_reduce[0] > self._current):
            block = self._to_reduce.popleft()
            if self.reductions:  # a step that has failed has none
                self.reductions.send(block)
        if self._current is not None:
            self.blocks[self._current].wait_for_gather()

    def _prefetch(self) -> None:
        if self._to_gather:
            self.blocks[self._to_gather[0]].start_gather()


class Forecast:
    """Expects a pass to use the blocks that this rank's earlier passes from the same block have used, or else all.

    Otherwise a model that alternates between two lists of blocks, such as XLM, would gather half of them in each layer.
    """

    def __init__(self, blocks: int) -> None:
        self._all = set(range(blocks))
        self._used_after: dict[tuple[int, bool], set[int]] = {}
        """The blocks that passes have used, by their first block and whether they were backward."""
        self._last: tuple[int, bool] | None = None
        self._used: set[int] = set()
        self._expected: set[int] = set()

    def record(self, block: int, is_backward: bool) -> None:
        """Notes that this rank uses a block. One that does not lie ahead of the last begins a pass."""
        if not self._lies_ahead(block, is_backward):
            self._expected = self._used_after.get((block, is_backward), self._all)
            self._used = self._used_after.setdefault((block, is_backward), set())
        self._used.add(block)
        self._last = block, is_backward

    def expected(self) -> set[int]:
        """Returns the block that was last recorded, and those that should follow it."""
        assert self._last
        return {block for block in self._expected if self._lies_ahead(block, self._last[1])}

    def _lies_ahead(self, block: int, is_backward: bool) -> bool:
        if self._last is None or self._last[1] != is_backward:
            return False
        return block <= self._last[0] if is_backward else block >= self._last[0]
