"""Prints messages for people. They go to stderr without secrets, and users' text in them cannot steer the terminal."""

import contextlib
import io
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from train_entry.errors import PodtrainError
from train_entry.redaction import without_secrets

log = logging.getLogger("podtrain")
steps_log = logging.getLogger("podtrain.steps")
"""The logger of the lines about single steps, which is turned off while a progress bar shows them."""
progress_log = logging.getLogger("podtrain.progress")
"""The logger of the lines about long work on the data."""

_PROGRESS_SECONDS = 10
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Returns `text` with its control characters written as escapes. Tabs and line feeds stay."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextlib.contextmanager
def advising_in_python(arguments: Mapping[str, str]) -> Iterator[None]:
    """Has the block's errors and log lines name Python's arguments. `arguments` gives one for each flag."""
    flag = re.compile(rf"(?<![^ (])({'|'.join(map(re.escape, arguments))})(?![\w-])")

    def reworded(text: str) -> str:
        return flag.sub(lambda match: arguments[match[0]], text)

    def reword_line(record: logging.LogRecord) -> bool:
        if flag.search(message := record.getMessage()):
            record.msg, record.args = reworded(message), None
        return True

    log.addFilter(reword_line)
    try:
        yield
    except PodtrainError as error:
        error.args = (reworded(str(error)),)
        raise
    finally:
        log.removeFilter(reword_line)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Turns the log off, except for progress, and sends what a task prints to stderr, so that stdout holds results."""
    was_disabled, log.disabled = log.disabled, True
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        log.disabled = was_disabled


class ProgressLog:
    """Logs a line now and then, so that short work says nothing."""

    def __init__(self) -> None:
        self._logged = time.monotonic()

    def update(self, message: str, *values: object) -> None:
        if time.monotonic() - self._logged >= _PROGRESS_SECONDS:
            self._logged = time.monotonic()
            progress_log.info(message, *values)


class _StderrHandler(logging.Handler):
    """The log handler that writes to stderr, with a prefix on warnings and errors."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time, because the progress bar swaps it.
        sys.stderr.write(prefix + printable(without_secrets(record.getMessage())) + "\n")
        sys.stderr.flush()


class _LossyFile(io.FileIO):
    """A file that drops what it cannot write, as when the terminal has hung up or the pipe's reader has gone."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content) or len(content)
        except OSError:
            return len(content)


class _LogStream(io.TextIOWrapper):
    """A text stream for logs. It hides secrets, in tracebacks too, and a failure to write never stops the program."""

    def __init__(self, original: TextIO) -> None:
        file = _LossyFile(original.fileno(), "w", closefd=False)
        super().__init__(io.BufferedWriter(file), original.encoding, "backslashreplace", line_buffering=True)

    def write(self, text: str) -> int:
        super().write(without_secrets(text))
        return len(text)


def _guarded(stream: Any, original: object) -> Any:
    """Returns `stream` as a `_LogStream`, unless the program has replaced it or it was closed from the start."""
    is_original = stream is not None and stream is original
    return _LogStream(stream) if is_original else stream


def treat_stdout_as_log() -> None:
    """Gives stdout the same guards as stderr, in a process that trains and so prints no results that must be exact."""
    sys.stdout = _guarded(sys.stdout, sys.__stdout__)


def log_to_stderr(level: int = logging.INFO) -> None:
    """Sends podtrain's log to stderr, and keeps secrets out of that stream. It is safe to call again."""
    log.setLevel(level)
    sys.stderr = _guarded(sys.stderr, sys.__stderr__)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal's encoding may lack characters of a label
        sys.stdout.reconfigure(errors="backslashreplace")
    if not any(isinstance(handler, _StderrHandler) for handler in log.handlers):
        log.addHandler(_StderrHandler())


def print_columns(rows: Sequence[Sequence[object]]) -> None:
    """Prints an aligned table on stdout, one line for each row."""
    cells = [[printable(str(cell)).replace("\n", "\\n").replace("\t", "\\t") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def discard_stdout() -> None:
    """Sends all further output to /dev/null, once its reader (such as `head`) has closed the pipe."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
