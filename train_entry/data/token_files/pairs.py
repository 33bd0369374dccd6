"""Reads and writes token files: `<prefix>.bin` holds the ids, and `<prefix>.idx` says where each sequence lies."""

import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from train_entry.data.splits import Subset
from train_entry.data.streams import Examples
from train_entry.data.token_files.index import DTYPES, HEADER, MAPPED_MAGIC, cut_short, read_index
from train_entry.errors import InputError
from train_entry.storage import CHUNK, Location
from train_entry.storage.cache import local_file
from train_entry.storage.data_sets.splits import fetch_if_on_hub, find_split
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
            ends = offsets * index.offset_bytes + sizes.astype(np.int64) * self.dtype.itemsize
            needed = max(needed, int(ends.max()))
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


def corpus_of(examples: Examples) -> Corpus | None:
    """Returns the token files behind the examples, or None if they are of another kind."""
    whole = examples.whole if isinstance(examples, Subset) else examples
    return whole if isinstance(whole, Corpus) else None


def sequence_lengths(corpus: Corpus, examples: Examples) -> np.ndarray:
    """Returns the lengths of the examples, which are the corpus or a subset of it."""
    return corpus.lengths[examples.indices] if isinstance(examples, Subset) else corpus.lengths


class TokenWriter:
    """Writes a pair of token files in constant memory. They grow in a scratch folder until `commit` moves them.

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
        """Moves the files to `prefix`. The index comes last, so a half-written pair is never taken for whole."""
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


def _mapped(path: Path) -> mmap.mmap | bytes:
    with Location(str(path)).open() as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""
