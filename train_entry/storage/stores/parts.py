"""Cuts a stream of unknown length into the parts of an upload."""

from collections.abc import Iterable, Iterator

from train_entry.storage.stores.base import CHUNK, Bytes

FIRST_PART_BYTES = 2 * CHUNK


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
