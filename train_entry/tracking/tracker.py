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
_MOST_WAITING_LOTS = 1000


@dataclass(frozen=True)
class Point:
    step: int
    time: float
    values: dict[str, float]
    """By tags such as train/loss."""


class Backend(Protocol):
    def log(self, points: Sequence[Point]) -> None: ...

    def close(self) -> None: ...


class Tracker:
    def __init__(self, name: str, start: Callable[[], Backend]) -> None:
        self._name = name
        self._rows: list[tuple[float, MetricRow]] = []
        self._sent = time.monotonic()
        self._lots: queue.SimpleQueue[list[tuple[float, MetricRow]] | None] = queue.SimpleQueue()
        self._warned = False
        self._thread = threading.Thread(target=self._serve, args=[start], name=f"podtrain-{name}", daemon=True)
        self._thread.start()

    def add_row(self, row: MetricRow) -> None:
        self._rows.append((time.time(), row))
        if time.monotonic() - self._sent > _SEND_EVERY_SECONDS:
            self.send()

    def send(self) -> None:
        if self._rows and self._thread.is_alive() and self._lots.qsize() < _MOST_WAITING_LOTS:
            self._lots.put(self._rows)
        self._rows, self._sent = [], time.monotonic()

    def close(self) -> None:
        self.send()
        self._lots.put(None)
        self._thread.join(_CLOSE_WITHIN_SECONDS)

    def _serve(self, start: Callable[[], Backend]) -> None:
        try:
            backend = start()
            while (rows := self._lots.get()) is not None:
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
