"""Rides out a time in which the API server does not answer."""

import time

from launcher.cluster.client import Unreachable
from train_entry.console import log


class OutageTimer:
    """A timer that warns once when an outage begins, and gives up with `advice` after `seconds`."""

    def __init__(self, seconds: float, advice: str) -> None:
        self._seconds = seconds
        self._advice = advice
        self._began: float | None = None

    def record_success(self) -> None:
        self._began = None

    def record_failure(self, error: Unreachable) -> None:
        if self._began is None:
            self._began = time.monotonic()
            log.warning("%s Retrying for %d s.", error, self._seconds)
        elif time.monotonic() - self._began > self._seconds:
            raise Unreachable(f"{error} {self._advice}") from error
