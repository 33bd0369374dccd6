"""Uploads a stream of unknown length in parts, as S3 and Azure need for a large file."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from train_entry.storage.stores.base import CHUNK, Bytes, Store

FIRST_PART_BYTES = 2 * CHUNK


class MultipartStore(Store, ABC):
    """A store that takes a small file in one request, and a large one part by part."""

    def write(self, pieces: Iterable[Bytes]) -> None:
        parts = parts_of(pieces)
        first = next(parts)
        if len(first) < part_size(0):
            self.write_whole(first)
            return
        parts = itertools.chain(iter([first]), parts)
        del first  # so that it is freed once it is sent
        self.write_parts(parts)

    @abstractmethod
    def write_whole(self, content: bytes) -> None: ...

    @abstractmethod
    def write_parts(self, parts: Iterator[bytes]) -> None: ...


def part_size(index: int) -> int:
    """Returns the size of a part. S3 takes 10,000 parts of up to 5 GiB, and these then add up to over 5 TiB."""
    # Some stores take only parts of one size, so the first 5,000 (78 GiB) are equal.
    doublings = max(0, index // 500 - 9)
    return FIRST_PART_BYTES << min(doublings, 8)


def parts_of(pieces: Iterable[Bytes]) -> Iterator[bytes]:
    """Yields at least one part. Only the last is shorter than its `part_size`."""
    index, part = 0, bytearray()
    for piece in pieces:
        rest = memoryview(piece).cast("B")
        while len(rest) >= (room := part_size(index) - len(part)):
            whole, rest = b"".join([part, rest[:room]]), rest[room:]
            index, part = index + 1, bytearray()
            yield whole
        part += rest
    if part or not index:
        yield bytes(part)
