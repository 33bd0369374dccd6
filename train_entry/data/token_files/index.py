"""Reads the `.idx` of a pair of token files, as podtrain, Formerbox, fairseq and Megatron write it."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from train_entry.errors import InputError
from train_entry.storage import Location

MAPPED_MAGIC = b"MMID\0\0"
DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
HEADER = struct.Struct("<BQQ")

# uint64 is read as int64, which is the same for any real id, because numpy joins it with other integers as floats.
_FAIRSEQ_DTYPES = DTYPES | {9: "<u4", 10: "<i8"}


@dataclass(frozen=True)
class TokenIndex:
    """Where the sequences lie in a `.bin` file. `sizes` and `offsets`, both (sequences,), are views of the index."""

    dtype: np.dtype
    sizes: np.ndarray
    offsets: np.ndarray
    offset_bytes: int = 1
    """The bytes in one unit of `offsets`."""
    first_id: int = 0
    """The number that stands for id 0 in the file."""


def read_index(content: Any, file: Location) -> TokenIndex:
    """Returns the index that `content`, the bytes of `file`, holds. Its first bytes tell its format."""
    for magic, read in _READERS.items():
        if content[: len(magic)] == magic:
            return read(_Cursor(content, file, len(magic)))
    raise InputError(f"{file} is not a token index: it starts with {bytes(content[:8])!r}.")


def cut_short(file: Location, size: int, needed: int) -> InputError:
    """Returns the error for a token file that has fewer bytes than its index says."""
    return InputError(f"{file} is truncated: it has {size:,} bytes of {needed:,}. Copy or make it again.")


@dataclass
class _Cursor:
    """A position in an index, which refuses to read past its end."""

    content: Any
    file: Location
    position: int

    @property
    def bytes_left(self) -> int:
        return len(self.content) - self.position

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack_from(layout, self.content, self._advance(struct.calcsize(layout)))

    def arrays(self, *layout: tuple[str, int]) -> list[np.ndarray]:
        """Reads arrays that lie end to end, each given by its type and length."""
        start, arrays = self._advance(sum(np.dtype(kind).itemsize * length for kind, length in layout)), []
        for kind, length in layout:
            arrays.append(np.frombuffer(self.content, kind, length, start))
            start += arrays[-1].nbytes
        return arrays

    def dtype(self, code: int, dtypes: Mapping[int, str]) -> np.dtype:
        if code not in dtypes:
            raise InputError(f"{self.file}: the type code {code} is not that of whole numbers.")
        return np.dtype(dtypes[code])

    def check_version(self) -> None:
        (version,) = self.numbers("<Q")
        if version != 1:
            raise InputError(f"{self.file} has version {version} of its format, and only version 1 is read.")

    def check_are_sequences(self, items: int, sizes: int) -> None:
        if sizes != items:
            raise InputError(f"{self.file}: it lists {sizes:,} sizes for {items:,} items, so they are not sequences.")

    def _advance(self, size: int) -> int:
        if size > self.bytes_left:
            raise cut_short(self.file, len(self.content), self.position + size)
        self.position += size
        return self.position - size


def _podtrain(cursor: _Cursor) -> TokenIndex:
    """Reads the kind that `podtrain preprocess` writes."""
    code, borders, count = cursor.numbers(HEADER.format)
    dtype = cursor.dtype(code, DTYPES)
    cursor.check_are_sequences(borders - 1, count)
    _, sizes, offsets = cursor.arrays(("<i4", borders), ("<i4", count), ("<i8", count))
    return TokenIndex(dtype, sizes, offsets)


def _formerbox(cursor: _Cursor) -> TokenIndex:
    code, items, count = cursor.numbers(HEADER.format)
    return _with_offsets_in_ids(cursor, cursor.dtype(code, DTYPES), items, count, first_id=0)


def _torchnet(cursor: _Cursor) -> TokenIndex:
    """Reads fairseq's older kind, whose ids count from 1 as in Lua."""
    cursor.check_version()
    code, _, items, count = cursor.numbers("<4Q")
    return _with_offsets_in_ids(cursor, cursor.dtype(code, _FAIRSEQ_DTYPES), items, count, first_id=1)


def _with_offsets_in_ids(cursor: _Cursor, dtype: np.dtype, items: int, count: int, first_id: int) -> TokenIndex:
    cursor.check_are_sequences(items, count)
    _, offsets, sizes = cursor.arrays(("<i8", count + 1), ("<i8", count + 1), ("<i8", count))
    return TokenIndex(dtype, sizes, offsets[:count], dtype.itemsize, first_id)


def _fairseq_or_megatron(cursor: _Cursor) -> TokenIndex:
    """Reads fairseq's or Megatron's index. Megatron adds the borders of documents, so the size tells them apart."""
    cursor.check_version()
    code, count = cursor.numbers("<BQ")
    if cursor.bytes_left == 12 * count:
        sizes, offsets = cursor.arrays(("<i4", count), ("<i8", count))
        dtype = cursor.dtype(code, _FAIRSEQ_DTYPES)
        # Megatron's index, if it is cut to this very size, does not start as fairseq's does.
        if offsets[:2].tolist() == [0, *(int(size) * dtype.itemsize for size in sizes[:1])][:count]:
            return TokenIndex(dtype, sizes, offsets)
    elif cursor.bytes_left >= 8 and cursor.numbers("<Q")[0] * 8 + 12 * count == cursor.bytes_left:
        sizes, offsets = cursor.arrays(("<i4", count), ("<i8", count))
        return TokenIndex(cursor.dtype(code, DTYPES), sizes, offsets)
    raise InputError(
        f"{cursor.file} is truncated or damaged: its {len(cursor.content):,} bytes are neither fairseq's nor "
        f"Megatron's index of {count:,} sequences of text. Copy or make it again."
    )


_READERS = {
    MAPPED_MAGIC: _podtrain,
    b"ID\0\0": _formerbox,
    b"ICD\0\0": _formerbox,
    b"MMIDIDX\0\0": _fairseq_or_megatron,
    b"TNTIDX\0\0": _torchnet,
}
