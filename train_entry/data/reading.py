"""Collects the readers' notes during one pass over data files, and checks that the files do not change meanwhile.

A file is read several times, and by every process. So readers report through the functions here and not through the
log, and their notes are shown once.
"""

import contextlib
import contextvars
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from train_entry.console import log
from train_entry.errors import InputError
from train_entry.storage import Location
from train_entry.storage.reader import changed_while_read

T = TypeVar("T")


@dataclass
class Reading:
    """The state of one pass. `versions` maps each file's URL to the file, and to its version before it was hashed."""

    versions: Mapping[str, tuple[Location, str]] = field(default_factory=dict)
    is_lenient: bool = False
    """Whether `refuse_or_warn` only warns."""
    described_labels: list[str] | None = None
    """The names that a data set's description gives to its integer labels."""
    notes: list[tuple[int, str]] = field(default_factory=list)
    """Messages, each with its log level."""
    label_names: list[str] | None = None
    """The names that the files' own metadata gives to their integer labels."""
    open_urls: list[str] | None = None
    """The files that are being read. It stays None for a reader that does not tell, such as a user's own."""
    warned_topics: set[str] = field(default_factory=set)
    """The topics that `refuse_or_warn_once` has warned of."""
    sought: tuple[str, int] | None = None
    """The file and line of a row that the caller looks for."""
    why_left_out: str | None = None
    """Why that row gives no example, once a reader has said so."""

    def run(self, items: Iterator[T]) -> Iterator[T]:
        """Yields the items of a reader, and collects the notes that it makes meanwhile."""
        context = contextvars.copy_context()
        context.run(_current.set, self)
        try:
            while True:
                yield context.run(next, items)
        except StopIteration:
            return

    def check_unchanged(self, urls: Sequence[str] | None = None) -> None:
        """Raises `InputError` if one of these files, by default any that may be open, has changed since its hash."""
        urls = self.open_urls if urls is None else urls
        for url in self.versions if urls is None else filter(self.versions.__contains__, urls):
            file, version = self.versions[url]
            if not (file.exists() and file.version() == version):
                raise changed_while_read(url)


_current: contextvars.ContextVar[Reading | None] = contextvars.ContextVar("reading", default=None)


def without_notes(items: Iterable[T]) -> Iterator[T]:
    """Yields the items of a reader that only looks ahead, and drops its notes."""
    return Reading(is_lenient=True).run(iter(items))


def refuse_or_warn(message: str, is_lenient: bool | None = None) -> None:
    """Refuses data whose reading would be a guess that may spoil the result. With `data.lenient`, it only warns.

    The message names the key that decides. `is_lenient` is for a caller outside a pass over the files.
    """
    reading = _current.get()
    if is_lenient is None and reading is None:  # a verb such as `preprocess`, which has no such key
        raise InputError(message)
    if not (reads_leniently() if is_lenient is None else is_lenient):
        raise InputError(f"{message} To read the data as it stands, set data.lenient: true.")
    warn(message)


def refuse_or_warn_once(topic: str, message: str) -> None:
    """Refuses a problem that many rows may have. With `data.lenient`, only the first such row gets a warning."""
    reading = _current.get() or Reading()
    if topic not in reading.warned_topics:
        refuse_or_warn(message)
        reading.warned_topics.add(topic)


def reads_leniently() -> bool:
    """Returns whether the present pass is one with `data.lenient`."""
    reading = _current.get()
    return reading is not None and reading.is_lenient


def warn(message: str) -> None:
    """Reports something odd in the data that has only one sensible reading."""
    _note(logging.WARNING, message)


def inform(message: str) -> None:
    """Reports how something in the data was understood."""
    _note(logging.INFO, message)


def leave_out(file: str, line: int, reason: str) -> None:
    """Reports why a row gives no example, for `validate --data --row`."""
    if (reading := _current.get()) and reading.sought == (file, line):
        reading.why_left_out = reason


def declare_labels(file: Location, names: Sequence[str]) -> None:
    """Reports the names that a file's metadata gives to its integer labels."""
    if reading := _current.get():
        if reading.label_names not in (None, list(names)):
            raise InputError(f"{file} names its labels differently from the files before it. Give all the same names.")
        reading.label_names = list(names)


def declared_labels() -> list[str] | None:
    """Returns the ClassLabel names of the column of labels that is being read, if it has any."""
    reading = _current.get()
    return reading.label_names or reading.described_labels if reading else None


@contextlib.contextmanager
def watch_for_changes(file: Location) -> Iterator[None]:
    """Raises `InputError` if the file changes while the block reads it, so that nothing is cached from it."""
    reading = _current.get() or Reading()
    reading.open_urls = urls = reading.open_urls or []
    urls.append(file.url)
    try:
        yield
        reading.check_unchanged([file.url])
    finally:
        urls.remove(file.url)


def _note(level: int, message: str) -> None:
    if reading := _current.get():
        reading.notes.append((level, message))
    else:
        log.log(level, "%s", message)
