"""Examples that are read from their files each time that they are needed, so that no process holds them all."""

import functools
import hashlib
import itertools
import json
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from train_entry.console import ProgressLog, log
from train_entry.data.memos import Memos, cache_key
from train_entry.data.reading import Reading
from train_entry.storage import Location
from train_entry.storage.cache import remembered_digest

Examples = Sequence[Any]
"""The examples of a split: anything with a length and an index. Each task chooses what one example is."""

# A block ends at either limit. Shards are made of whole blocks, so their borders depend on the examples alone.
_BLOCK_ROWS = 256
_BLOCK_SIZE = 128_000
_WHOLE = "all"
_SURVEY_FORMAT = 2
"""The version of a cached survey. It is part of the file's name, since a cache may hold several."""


class Measures(Protocol):
    """The methods of a task by which a survey gets an example's labels and its size."""

    def gold(self, example: Any) -> Sequence[str | None]: ...

    def size(self, example: Any) -> int: ...


@dataclass
class Survey:
    """The counts of a split, from one pass over its examples."""

    blocks: list[int] = field(default_factory=list)
    """The number of examples in each block."""
    labels: dict[str, int] = field(default_factory=dict)
    """How often each label occurs, as the files spell it, in the order of first appearance."""
    unlabelled: int = 0
    """The number of texts or words that have no label."""


@dataclass(frozen=True)
class Division:
    """A rule that assigns each example to a split. `settings` are JSON values that identify the rule in the cache."""

    settings: Any
    assign: Callable[[Iterator[Any]], Iterable[tuple[str | None, Any]]]


_UNDIVIDED = Division(None, lambda examples: zip(itertools.repeat(_WHOLE), examples))


class Source:
    """Data files, with the function that reads their examples.

    `settings` are JSON values that name all else that the examples depend on. Without files, the examples are in
    memory, and nothing about them is cached.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[Any]],
        measures: Measures,
        files: Sequence[Location] = (),
        settings: Any = None,
        cache: Location | None = None,
        label_names: list[str] | None = None,
        is_kept_on_node: bool = True,
        is_lenient: bool = False,
    ) -> None:
        self._read = read
        self.measures = measures
        self._files = files
        self._is_lenient = is_lenient
        self._described_labels = label_names
        self._versions = {file.url: (file, file.version()) for file in files}
        # A name may decide a file's format, or which row it belongs to. Where the files lie plays no part.
        paths = [f"/{file.url}" for file in files]
        folder = posixpath.commonpath(list(map(posixpath.dirname, paths))) if files else ""
        contents, progress = [], ProgressLog()
        for file, path in zip(files, paths, strict=True):
            contents.append((posixpath.relpath(path, folder), remembered_digest(file, cache)))
            progress.update("Hashing the data: %s of %s files.", f"{len(contents):,}", f"{len(files):,}")
        self.key = cache_key("examples", contents, settings, label_names) if files else None
        self.memos = Memos(self.key, cache, is_kept_on_node)
        self.label_names = label_names
        """The names that the data's own metadata gives to its integer labels."""
        self._is_surveyed = False

    def start(self) -> tuple[Reading, Iterator[Any]]:
        """Starts a pass over the examples."""
        reading = Reading(self._versions, self._is_lenient, self._described_labels)
        return reading, reading.run(iter(self._read()))

    def remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        """Returns a JSON value that depends only on the examples and on `name`. It is computed once."""

        def of_unchanged_files() -> Any:
            value = compute()
            self.check_unchanged()
            return value

        return self.memos.get(name, of_unchanged_files)

    def check_unchanged(self) -> None:
        """Raises `InputError` if a file has changed since it was hashed."""
        Reading(self._versions).check_unchanged()

    def surveys(self, division: Division) -> dict[str, Survey]:
        """Returns the survey of each split, which checks every row. The first call logs the readers' notes."""
        name = f"survey-{cache_key(_SURVEY_FORMAT, division.settings)[:12]}"
        found = self.remembered(name, lambda: self._survey(division))
        if not self._is_surveyed:
            self._is_surveyed, self.label_names = True, found["label_names"] or self.label_names
            for level, text in found["notes"]:
                log.log(level, "%s", self._with_paths(text))
        return {name: Survey(**values) for name, values in found["splits"].items()}

    def _survey(self, division: Division) -> dict[str, Any]:
        reading, examples = self.start()
        builders: dict[str | None, _SurveyBuilder] = defaultdict(_SurveyBuilder)
        progress, gold, size = ProgressLog(), self.measures.gold, self.measures.size
        for count, (split, example) in enumerate(division.assign(examples), start=1):
            builders[split].add(size(example), gold(example))
            if count % _BLOCK_ROWS == 0 and self._files:
                progress.update("Reading %s: %s rows so far.", self._files[0].name, f"{count:,}")
        return {
            "splits": {split: asdict(builder.survey()) for split, builder in builders.items() if split},
            "notes": [[level, self._without_paths(text)] for level, text in reading.notes],
            "label_names": reading.label_names,
        }

    def _without_paths(self, text: str) -> str:
        """Puts numbers in place of the files' paths, since the same files may lie elsewhere at the next start."""
        for number, file in enumerate(self._files):
            text = text.replace(str(file), f"\0{number}\0")
        return text

    def _with_paths(self, text: str) -> str:
        for number, file in enumerate(self._files if "\0" in text else ()):
            text = text.replace(f"\0{number}\0", str(file))
        return text


class Stream(Sequence[Any]):
    """The examples of one split of a source. Iterating holds none of them; indexing loads all up to that index."""

    def __init__(self, source: Source, division: Division = _UNDIVIDED, split: str = _WHOLE) -> None:
        self.source = source
        self._division = division
        self._split = split
        self._name = cache_key(division.settings, split)[:12]
        self._loaded: list[Any] = []

    @property
    def key(self) -> str | None:
        """A digest of all that the examples depend on, or None if they do not come from files."""
        return self.source.key and cache_key(self.source.key, self._name)

    @functools.cached_property
    def survey(self) -> Survey:
        return self.source.surveys(self._division).get(self._split, Survey())

    @functools.cached_property
    def _count(self) -> int:
        return sum(self.survey.blocks)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return self.start()[1]

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        needed = 1 + (max(chosen, default=-1) if isinstance(chosen, range) else chosen)
        if needed > len(self._loaded):
            self._loaded = list(itertools.islice(self, 2 * needed))
        return [self._loaded[each] for each in chosen] if isinstance(chosen, range) else self._loaded[chosen]

    def start(self) -> tuple[Reading, Iterator[Any]]:
        """Starts a pass over the examples."""
        reading, examples = self.source.start()
        if self._division is _UNDIVIDED:
            return reading, examples
        return reading, (example for split, example in self._division.assign(examples) if split == self._split)

    def remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        """Returns a JSON value that depends only on the examples and on `name`. It is computed once."""
        return self.source.remembered(f"{name}-{self._name}", compute)

    def publish(self, cache: Location) -> None:
        """Stores all that is remembered of the examples in `cache`, where other machines find it."""
        self.source.memos.publish(cache)

    def content_digest(self, content: Callable[[Any], Any]) -> str:
        """Returns the SHA-256 of the JSON list that holds the `content` of each example."""

        def compute() -> str:
            hasher, progress = hashlib.sha256(b"["), ProgressLog()
            for number, chunk in enumerate(self.chunks(1)):
                hasher.update((", " if number else "").encode() + json.dumps(list(map(content, chunk)))[1:-1].encode())
                progress.update("Hashing the texts: %d%%.", 100 * number // len(self.survey.blocks))
            hasher.update(b"]")
            return hasher.hexdigest()

        return str(self.remembered("content", compute))

    def chunk_sizes(self, blocks: int) -> list[int]:
        """Returns the number of examples in each chunk of so many blocks."""
        sizes = self.survey.blocks
        return [sum(sizes[start : start + blocks]) for start in range(0, len(sizes), blocks)]

    def chunks(self, blocks: int) -> Iterator[list[Any]]:
        """Yields the examples in chunks of so many blocks."""
        sizes, examples = self.chunk_sizes(blocks), iter(self)
        return (list(itertools.islice(examples, size)) for size in sizes)


def rows_also_in(train: Stream, held_out: Stream, content: Callable[[Any], Any]) -> Any:
    """Returns whether each held-out example's content is also in training. It holds a few numbers for each."""
    import numpy as np

    def hashes(examples: Any) -> np.ndarray:
        return np.fromiter((hash(repr(content(example))) for example in examples), np.int64)

    sought = np.sort(in_order := hashes(held_out))
    is_found = np.zeros(len(sought), bool)
    for chunk in train.chunks(32):
        found = hashes(chunk)
        places = np.searchsorted(sought, found).clip(max=len(sought) - 1)
        is_found[places[sought[places] == found]] = True
    # Only the first of equal hashes is marked.
    return is_found[np.searchsorted(sought, in_order)]


class _SurveyBuilder:
    """Counts the examples of one split into a `Survey`."""

    def __init__(self) -> None:
        self._blocks: list[int] = []
        self._labels: Counter[Any] = Counter()
        self._block_labels: list[str | None] = []
        self._block_rows = self._block_size = 0

    def add(self, size: int, labels: Sequence[str | None]) -> None:
        self._block_labels += labels
        self._block_rows += 1
        self._block_size += size
        if self._block_rows == _BLOCK_ROWS or self._block_size >= _BLOCK_SIZE:
            self._end_block()

    def survey(self) -> Survey:
        if self._block_rows:
            self._end_block()
        unlabelled = self._labels.pop(None, 0)
        return Survey(self._blocks, dict(self._labels), unlabelled)

    def _end_block(self) -> None:
        self._blocks.append(self._block_rows)
        self._labels.update(self._block_labels)
        self._block_labels, self._block_rows, self._block_size = [], 0, 0
