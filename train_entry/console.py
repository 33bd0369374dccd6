"""Messages for people. They go to stderr, and users' text in them cannot steer the terminal."""

import logging
import re
import sys

log = logging.getLogger("podtrain")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time, because the progress bar swaps it.
        sys.stderr.write(prefix + printable(record.getMessage()) + "\n")
        sys.stderr.flush()


def log_to_stderr(level: int = logging.INFO) -> None:
    log.setLevel(level)
    if not any(isinstance(handler, _Handler) for handler in log.handlers):
        log.addHandler(_Handler())
