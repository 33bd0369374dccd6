"""Writes token files in constant memory. The index appears last, so a half-written pair is never taken for whole."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from train_entry.data.token_files.index import DTYPES, HEADER, MAPPED_MAGIC
from train_entry.data.token_files.reader import TokenNotes
from train_entry.errors import InputError
from train_entry.storage import Location


class TokenWriter:
    """The writer of one pair of token files, which grow in a scratch folder until `commit` moves them.

    `scratch` is a local folder. For a local output it must be on the same disk, since the files are renamed.
    """

    def __init__(self, scratch: Path, vocabulary_size: int) -> None:
        self._scratch = scratch
        self._code = 8 if vocabulary_size <= 2**16 else 4
        self._dtype = np.dtype(DTYPES[self._code])
        self.sequences = self.tokens = 0
        for name in ("bin", "sizes"):
            (scratch / name).write_bytes(b"")

    def add(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        """Appends sequences. `ids` has shape (tokens,) and holds them end to end; `lengths` is (sequences,)."""
        for name, values in (("bin", ids.astype(self._dtype)), ("sizes", lengths.astype("<i4"))):
            with (self._scratch / name).open("ab") as file:
                file.write(values.data)
        self.sequences += len(lengths)
        self.tokens += len(ids)
        if self.sequences >= 2**31 - 1:
            raise InputError("A token file holds at most 2^31 sequences. Split the input, and train on a glob.")

    def commit(self, prefix: Location, notes: TokenNotes) -> None:
        """Moves the files to `prefix`. The old index goes first, and the new one comes last."""
        with (self._scratch / "idx").open("wb") as file:
            file.writelines(self._index())
        prefix.suffixed(".idx").remove()
        self._move("bin", prefix)
        notes.write(prefix.suffixed(".meta.json"))
        self._move("idx", prefix)

    def _move(self, name: str, prefix: Location) -> None:
        source, target = self._scratch / name, prefix.suffixed(f".{name}")
        if not target.is_local:
            target.copy_from(Location(str(source)))
            return
        with source.open("rb") as file:
            os.fsync(file.fileno())
        source.replace(target.path)

    def _index(self) -> Iterator[bytes]:
        """Yields the content of the index file: the header, the dimensions, the sizes and the offsets."""
        sizes = Location(str(self._scratch / "sizes"))
        yield MAPPED_MAGIC + HEADER.pack(self._code, self.sequences + 1, self.sequences)
        for start in range(0, self.sequences + 1, 1 << 20):
            yield np.arange(start, min(start + (1 << 20), self.sequences + 1), dtype="<i4").tobytes()
        yield from sizes.chunks()
        offset = 0
        for chunk in sizes.chunks():
            lengths = np.frombuffer(chunk, "<i4").astype("<i8") * self._dtype.itemsize
            yield (offset + lengths.cumsum() - lengths).tobytes()
            offset += int(lengths.sum())
