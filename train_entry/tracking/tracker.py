"""Feeds a tracker from a thread of its own, so that neither its failure nor its slowness stops training."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from train_entry.console import log
from train_entry.errors import first_line
from train_entry.runs.history import MetricRow

_SEND_EVERY_SECONDS = 5
_CLOSE_WITHIN_SECONDS = 30
_MAX_QUEUED_CHUNKS = 1000


@dataclass(frozen=True)
class Point:
    """The values that were logged at one step."""

    step: int
    time: float
    values: dict[str, float]
    """The values by their tags, such as train/loss."""


class Backend(Protocol):
    """The client of one tracking service. It is made and called on the tracker's thread alone."""

    def log(self, points: Sequence[Point]) -> None: ...

    def close(self) -> None: ...


class Tracker:
    """A queue of metric rows, and the thread that passes them to the back end that `start` makes."""

    def __init__(self, name: str, start: Callable[[], Backend]) -> None:
        self._name = name
        self._rows: list[tuple[float, MetricRow]] = []
        self._last_sent = time.monotonic()
        self._queue: queue.SimpleQueue[list[tuple[float, MetricRow]] | None] = queue.SimpleQueue()
        self._warned = False
        self._thread = threading.Thread(target=self._feed_backend, args=[start], name=f"podtrain-{name}", daemon=True)
        self._thread.start()

    def add_row(self, row: MetricRow) -> None:
        """Buffers a row, and sends the buffer if it has waited for a few seconds."""
        self._rows.append((time.time(), row))
        if time.monotonic() - self._last_sent > _SEND_EVERY_SECONDS:
            self.send()

    def send(self) -> None:
        """Hands the buffered rows to the thread. They are dropped if it has died or is far behind."""
        if self._rows and self._thread.is_alive() and self._queue.qsize() < _MAX_QUEUED_CHUNKS:
            self._queue.put(self._rows)
        self._rows, self._last_sent = [], time.monotonic()

    def close(self) -> None:
        """Sends the remaining rows, and waits a limited time for the back end to finish."""
        self.send()
        self._queue.put(None)
        self._thread.join(_CLOSE_WITHIN_SECONDS)

    def _feed_backend(self, start: Callable[[], Backend]) -> None:
        try:
            backend = start()
            while (rows := self._queue.get()) is not None:
                try:
                    backend.log([_point(*each) for each in rows])
                except Exception as error:
                    self._warn(error)
            backend.close()
        except Exception as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            log.warning("%s failed, and training goes on without it: %s", self._name, first_line(error))
        self._warned = True


def _point(when: float, row: MetricRow) -> Point:
    values = {f"{row['split']}/{name}": float(value) for name, value in row.items() if name not in ("step", "split")}
    return Point(row["step"], when, values)
