"""A node's log, which is printed as it comes, and stored in the run folder so that it outlasts the pod."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Self

from train_entry.console import log, printable
from train_entry.errors import PodtrainError
from train_entry.redaction import without_secrets
from train_entry.runs.folder import LOG_PIECES_OF_A_MEMBER
from train_entry.storage import Location

_PIECE_CHARACTERS = 256_000
_STORE_SECONDS = 5


class AttemptLog(logging.Handler):
    """Collects the workers' output and, as a logging handler, the supervisor's own messages."""

    def __init__(self, folder: Location, node: int, serial: int) -> None:
        super().__init__()
        self.attempt_id: str | None = None
        """The attempt under which the log is stored. A member has none until it has found its group."""
        self._folder = folder
        self._node = node
        self._index = serial * LOG_PIECES_OF_A_MEMBER
        self._piece = ""
        self._unstored: list[str] = []
        self._storing = threading.Lock()

    @contextlib.contextmanager
    def kept(self) -> Iterator[Self]:
        """Collects the supervisor's messages within the block, and stores the log every few seconds and at its end."""
        has_ended = threading.Event()

        def store_often() -> None:
            while not has_ended.wait(_STORE_SECONDS):
                self.store()

        threading.Thread(target=store_often, name="podtrain-log", daemon=True).start()
        log.addHandler(self)
        try:
            yield self
        finally:
            log.removeHandler(self)
            has_ended.set()
            self.store()

    def emit(self, record: logging.LogRecord) -> None:
        self.keep(record.getMessage())

    def keep(self, line: str) -> None:
        """Adds a line to the stored log, without showing it."""
        self._unstored.append(printable(without_secrets(line)) + "\n")

    def relay(self, text: str) -> None:
        """Shows the workers' output, and adds it to the stored log."""
        if text:
            text = printable(without_secrets(text))
            self._unstored.append(text)
            sys.stderr.write(text)
            sys.stderr.flush()

    def store(self) -> None:
        """Writes the new lines. Object stores cannot append, so the last piece is written again until it is full."""
        with self._storing, contextlib.suppress(PodtrainError):  # the lines stay for the next call
            if self.attempt_id and (count := len(self._unstored)):
                piece = self._piece + "".join(self._unstored[:count])
                (self._folder / f"{self.attempt_id}-node-{self._node}-{self._index:04d}.log").write(piece)
                del self._unstored[:count]
                self._piece = piece
                if len(piece) > _PIECE_CHARACTERS:
                    self._index, self._piece = self._index + 1, ""
