"""Reads token files: `<prefix>.bin` holds the ids end to end, and `<prefix>.idx` says where each sequence lies."""

import mmap
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from train_entry.errors import InputError
from train_entry.storage import CHUNK, Location
from train_entry.storage.cache import local_file
from train_entry.storage.records import Record

MAPPED_MAGIC = b"MMID\0\0"
DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
HEADER = struct.Struct("<BQQ")

_MAGICS = (MAPPED_MAGIC, b"ID\0\0", b"ICD\0\0")


class TokenNotes(Record):
    """The metadata in `<prefix>.meta.json`, which `podtrain preprocess` adds. The files can be read without it."""

    format: int = 1
    vocabulary: str
    """A digest of the tokenizer's vocabulary."""
    documents: int
    sequences: int
    tokens: int


def token_prefixes(path: Location) -> list[Location]:
    """Returns the prefixes that a prefix, either file of a pair, or a glob names; none for other data."""
    files = path.glob()
    if files == [path] and path.kind() != "file":
        files = [file for file in (path.suffixed(".bin"), path.suffixed(".idx")) if file.exists()]
    urls = dict.fromkeys(file.url[:-4] for file in files if file.name.endswith((".bin", ".idx")))
    others = [file for file in files if not file.name.endswith((".bin", ".idx", ".meta.json"))]
    if urls and others:
        raise InputError(f"{path} matches token files and also {others[0]}. Use a pattern for one kind, such as *.idx.")
    return [Location(url, path.endpoint) for url in urls]


class TokenFile:
    """A memory-mapped pair of token files. A node's processes share its pages, and it need not fit in memory."""

    def __init__(self, prefix: Location) -> None:
        self.data, self.index = prefix.suffixed(".bin"), prefix.suffixed(".idx")
        for file in (self.index, self.data):
            if not file.exists():
                raise InputError(f"{file} does not exist. If `podtrain preprocess` was interrupted, run it again.")
        self.notes = TokenNotes.read(prefix.suffixed(".meta.json"))
        self._read_index(_mapped(local_file(self.index)))
        self._path = local_file(self.data)
        self._ids = _mapped(self._path)
        if isinstance(self._ids, mmap.mmap):
            self._ids.madvise(mmap.MADV_RANDOM)
        self._check_extents()

    def __len__(self) -> int:
        return len(self.lengths)

    def ids(self, item: int) -> np.ndarray:
        """Returns the token ids of one sequence, with shape (length,), as a view of the file."""
        return np.frombuffer(self._ids, self.dtype, self.lengths[item], int(self._offsets[item]) * self._offset_bytes)

    def id_range(self) -> tuple[int, int]:
        """Returns bounds on the token ids, which always include 0. This reads the whole file."""
        lowest = highest = 0
        for chunk in Location(str(self._path)).chunks():
            ids = np.frombuffer(chunk, self.dtype, len(chunk) // self.dtype.itemsize)
            lowest, highest = min(lowest, int(ids.min(initial=0))), max(highest, int(ids.max(initial=0)))
        return lowest, highest

    def _read_index(self, index: Any) -> None:
        magic = next((magic for magic in _MAGICS if index[: len(magic)] == magic), None)
        if magic is None:
            raise InputError(f"{self.index} is not a token index: it starts with {bytes(index[:8])!r}.")
        position = len(magic) + HEADER.size
        if len(index) < position:
            raise self._cut_short(self.index, len(index), position)
        code, count, sizes = HEADER.unpack(index[len(magic) : position])
        if code not in DTYPES:
            raise InputError(f"{self.index}: the type code {code} is not that of whole numbers.")
        self.dtype = np.dtype(DTYPES[code])
        if magic == MAPPED_MAGIC:
            count -= 1
            layout = {"dimensions": ("<i4", count + 1), "sizes": ("<i4", sizes), "offsets": ("<i8", count)}
        else:
            layout = {"dimensions": ("<i8", count + 1), "offsets": ("<i8", count + 1), "sizes": ("<i8", sizes)}
        if sizes != count:
            raise InputError(f"{self.index}: it lists {sizes:,} sizes for {count:,} items, so they are not sequences.")
        needed = position + sum(np.dtype(kind).itemsize * length for kind, length in layout.values())
        if len(index) < needed:
            raise self._cut_short(self.index, len(index), needed)
        arrays = {}
        for name, (kind, length) in layout.items():
            arrays[name] = np.frombuffer(index, kind, length, position)
            position += arrays[name].nbytes
        self._sizes, self._offsets = arrays["sizes"], arrays["offsets"][:count]
        self._offset_bytes = 1 if magic == MAPPED_MAGIC else self.dtype.itemsize
        self.lengths = self._sizes.astype(np.int32)

    def _check_extents(self) -> None:
        """Checks that the index covers exactly the bytes of the data file."""
        needed = 0
        for start in range(0, len(self), CHUNK // 8):
            sizes, offsets = self._sizes[start : start + CHUNK // 8], self._offsets[start : start + CHUNK // 8]
            if min(sizes.min(), offsets.min()) < 0 or sizes.max() >= 2**31 or offsets.max() >= 2**56:
                raise InputError(f"{self.index} is damaged: it has an impossible size or offset.")
            needed = max(
                needed, int((offsets * self._offset_bytes + sizes.astype(np.int64) * self.dtype.itemsize).max())
            )
        if len(self._ids) < needed:
            raise self._cut_short(self.data, len(self._ids), needed)
        if len(self._ids) > needed:
            raise InputError(
                f"{self.data} has {len(self._ids):,} bytes, and its index covers {needed:,}. Are they a pair?"
            )

    @staticmethod
    def _cut_short(file: Location, size: int, needed: int) -> InputError:
        return InputError(f"{file} is truncated: it has {size:,} bytes of {needed:,}. Copy or make it again.")


class Corpus(Sequence[np.ndarray]):
    """The sequences of one or more token files."""

    def __init__(self, files: list[TokenFile]) -> None:
        self.files = files
        self.lengths = files[0].lengths if len(files) == 1 else np.concatenate([file.lengths for file in files])
        self._ends = np.cumsum([len(file) for file in files])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Any:
        number = int(np.searchsorted(self._ends, index, side="right"))
        return self.files[number].ids(index - self._ends[number] + len(self.files[number]))

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))


def _mapped(path: Path) -> mmap.mmap | bytes:
    with Location(str(path)).open() as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""
