"""Reads token files: `<prefix>.bin` holds the ids end to end, and `<prefix>.idx` says where each sequence lies."""

import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from train_entry.data.splits import Subset
from train_entry.data.streams import Examples
from train_entry.data.token_files.index import cut_short, read_index
from train_entry.errors import InputError
from train_entry.storage import CHUNK, Location
from train_entry.storage.cache import local_file
from train_entry.storage.data_sets import fetch_if_on_hub, find_split
from train_entry.storage.records import Record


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
    if find_split(path):
        return []
    path = fetch_if_on_hub(path)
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
        self._index = read_index(_mapped(local_file(self.index)), self.index)
        self.dtype, self.lengths = self._index.dtype, self._index.sizes.astype(np.int32)
        self._path = local_file(self.data)
        self._ids = _mapped(self._path)
        if isinstance(self._ids, mmap.mmap):
            self._ids.madvise(mmap.MADV_RANDOM)
        self._check_extents()

    def __len__(self) -> int:
        return len(self.lengths)

    def ids(self, item: int) -> np.ndarray:
        """Returns the token ids of one sequence, with shape (length,). They may be a view of the file."""
        index = self._index
        ids = np.frombuffer(self._ids, self.dtype, self.lengths[item], int(index.offsets[item]) * index.offset_bytes)
        return ids.astype(np.int64) - index.first_id if index.first_id else ids

    def id_range(self) -> tuple[int, int]:
        """Returns bounds on the token ids, which always include 0. This reads the whole file."""
        lowest = highest = first = self._index.first_id
        for chunk in Location(str(self._path)).chunks():
            ids = np.frombuffer(chunk, self.dtype, len(chunk) // self.dtype.itemsize)
            lowest, highest = min(lowest, int(ids.min(initial=first))), max(highest, int(ids.max(initial=first)))
        return lowest - first, highest - first

    def _check_extents(self) -> None:
        """Checks that the index covers exactly the bytes of the data file."""
        index, needed = self._index, 0
        for start in range(0, len(self), CHUNK // 8):
            sizes, offsets = index.sizes[start : start + CHUNK // 8], index.offsets[start : start + CHUNK // 8]
            if min(sizes.min(), offsets.min()) < 0 or sizes.max() >= 2**31 or offsets.max() >= 2**56:
                raise InputError(f"{self.index} is damaged: it has an impossible size or offset.")
            needed = max(
                needed, int((offsets * index.offset_bytes + sizes.astype(np.int64) * self.dtype.itemsize).max())
            )
        if len(self._ids) < needed:
            raise cut_short(self.data, len(self._ids), needed)
        if len(self._ids) > needed:
            raise InputError(
                f"{self.data} has {len(self._ids):,} bytes, and its index covers {needed:,}. Are they a pair?"
            )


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


def corpus_of(examples: Examples) -> Corpus | None:
    """Returns the token files behind the examples, or None if they are of another kind."""
    whole = examples.whole if isinstance(examples, Subset) else examples
    return whole if isinstance(whole, Corpus) else None


def sequence_lengths(corpus: Corpus, examples: Examples) -> np.ndarray:
    """Returns the lengths of the examples, which are the corpus or a subset of it."""
    return corpus.lengths[examples.indices] if isinstance(examples, Subset) else corpus.lengths


def _mapped(path: Path) -> mmap.mmap | bytes:
    with Location(str(path)).open() as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""
