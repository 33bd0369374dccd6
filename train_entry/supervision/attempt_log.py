"""An attempt's log on one node, which is shown as it comes and kept in the run folder for when the pod is gone."""

import logging
import sys
import threading

from train_entry.console import printable
from train_entry.redaction import without_secrets
from train_entry.storage import Location

_PIECE_CHARACTERS = 256_000


class AttemptLog(logging.Handler):
    """Collects the workers' output and, as a logging handler, the supervisor's own messages."""

    def __init__(self, folder: Location, attempt_id: str, node: int) -> None:
        super().__init__()
        self._prefix = folder / f"{attempt_id}-node-{node}"
        self._index = 0
        self._piece = ""
        self._unstored: list[str] = []
        self._storing = threading.Lock()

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
        with self._storing:
            if count := len(self._unstored):
                piece = self._piece + "".join(self._unstored[:count])
                self._prefix.suffixed(f"-{self._index:04d}.log").write(piece)
                del self._unstored[:count]
                self._piece = piece
                if len(piece) > _PIECE_CHARACTERS:
                    self._index, self._piece = self._index + 1, ""
