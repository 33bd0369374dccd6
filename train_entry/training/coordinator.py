"""The collectives that make all ranks take the same path through the loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from train_entry.checkpointing.output import RunOutput
from train_entry.distributed.ranks import Ranks
from train_entry.errors import Stopped
from train_entry.runs.attempts import attempt_number
from train_entry.training.loader import RankBatch
from train_entry.training.starting.session import Session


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
    """Sums each step's counts over the ranks, and has them agree on when to stop and when to store a checkpoint."""

    def __init__(self, ranks: Ranks, loss_terms: Sequence[str], session: Session, output: RunOutput) -> None:
        self._ranks = ranks
        self._loss_terms = loss_terms
        self._session = session
        self._output = output
        self._attempt = attempt_number(session.attempt_id)

    def begin_step(self, batch: RankBatch) -> BatchTotals:
        """Returns the totals of the batch. Raises `Stopped` on all ranks if any was asked to stop or to pause."""
        session, output, writer = self._session, self._output, self._output.uploader.writer
        stored_here = writer.metrics.stored_step if writer else 0
        news = [session.should_stop() or session.should_pause(), output.checkpointer.is_overdue(), stored_here]
        sizes = [batch.examples, batch.tokens, *(batch.counts.get(term, 0) for term in self._loss_terms)]
        stop, due, stored_step, examples, tokens, *counts = self._ranks.all_reduce_numbers([*news, *sizes])
        if stored_step:
            output.backlog.confirm(self._attempt, int(stored_step))
        if stop:
            raise Stopped("stopped on request")
        return BatchTotals(dict(zip(self._loss_terms, counts, strict=True)), int(examples), int(tokens), bool(due))

    def any(self, flag: bool) -> bool:
        """Returns whether the flag is set on any rank."""
        return bool(self._ranks.all_reduce_numbers([flag])[0])
