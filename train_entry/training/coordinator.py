"""What the ranks must agree on for all of them to take the same path through the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from train_entry.distributed.ranks import Ranks
from train_entry.errors import Stopped
from train_entry.training.loader import RankBatch


@dataclass(frozen=True)
class BatchTotals:
    """The sizes of a step's whole batch, over all ranks."""

    counts: dict[str, float]
    """What each loss term is divided by."""
    examples: int
    tokens: int
    checkpoint_due: bool
    """Whether the time for a checkpoint has come. It travels with the sizes, and so costs no collective of its own."""


class Coordinator:
    """Turns what each rank knows into one decision for all."""

    def __init__(self, ranks: Ranks, loss_terms: Sequence[str], should_stop: Callable[[], bool]) -> None:
        self._ranks = ranks
        self._loss_terms = loss_terms
        self._should_stop = should_stop

    def begin_step(self, batch: RankBatch, checkpoint_due: bool) -> BatchTotals:
        """Returns the totals of the batch. Raises `Stopped` on all ranks if any was asked to stop."""
        flags = [self._should_stop(), checkpoint_due]
        sizes = [batch.examples, batch.tokens]
        own_counts = [batch.counts[term] for term in self._loss_terms]
        stop, due, examples, tokens, *counts = self._ranks.all_reduce_numbers([*flags, *sizes, *own_counts])
        if stop:
            raise Stopped("stopped on request")
        return BatchTotals(dict(zip(self._loss_terms, counts, strict=True)), int(examples), int(tokens), bool(due))

    def any(self, flag: bool) -> bool:
        """Returns whether the flag is set on any rank."""
        return bool(self._ranks.all_reduce_numbers([flag])[0])
