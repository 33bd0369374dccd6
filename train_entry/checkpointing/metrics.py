"""Uploads the metric rows of steps and validations, several at a time."""

import time

from train_entry.checkpointing.background import BackgroundQueue
from train_entry.runs.history import Backlog, HistoryWriter, MetricRow

METRICS_EVERY_SECONDS = 5


class MetricsWriter:
    """Collects one attempt's rows on rank 0, and queues them every few seconds."""

    def __init__(self, queue: BackgroundQueue, backlog: Backlog) -> None:
        self.history = HistoryWriter(queue.folder.metrics, queue.attempt_id, backlog.after)
        self.stored_step = 0
        """The last step whose row is stored."""
        self._queue = queue
        self._last_row = _order_of(backlog.rows[-1]) if backlog.rows else (backlog.after, "train")
        self._waiting: list[MetricRow] = []
        self._queued_at = time.monotonic()

    @property
    def has_rows(self) -> bool:
        """Whether the run has made a step. A group may be ended, to take in a newcomer, before its first."""
        return self._last_row > (0, "train")

    def is_new(self, row: MetricRow) -> bool:
        """Returns whether `row` comes after all that were added."""
        return _order_of(row) > self._last_row

    def add(self, row: MetricRow) -> None:
        self._waiting.append(row)
        self._last_row = _order_of(row)
        if self._queue.is_idle() and time.monotonic() - self._queued_at > METRICS_EVERY_SECONDS:
            self.queue_rows()

    def queue_rows(self) -> None:
        """Queues the upload of the rows that are waiting."""
        rows, self._waiting, self._queued_at = self._waiting, [], time.monotonic()

        def store() -> None:
            self.history.store(rows)
            self.stored_step = rows[-1]["step"]

        if rows:
            self._queue.submit("rows", store)


def _order_of(row: MetricRow) -> tuple[int, str]:
    return row["step"], row["split"]
