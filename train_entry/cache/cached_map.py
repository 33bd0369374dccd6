"""Maps a function over a split once. The processes divide its shards, and share them through `data.cache`."""

import collections
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from train_entry.cache.shard_files import ShardFiles
from train_entry.console import ProgressLog, log
from train_entry.data.encoded import Arrays, Table
from train_entry.data.memos import Memos, cache_key
from train_entry.data.mixing.streams import naming_source, sources_of_chunks
from train_entry.data.streams import Stream
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.threads import background_pool
from train_entry.errors import InputError, Stopped, StorageError
from train_entry.storage import Location

TOKEN_BLOCKS = 32
"""The blocks of examples in a shard that a tokenizer makes."""
MODEL_BLOCKS = 4
"""The same for a shard that a model makes, which takes far longer."""
# Each shard is a mapping of its own, and a process may have only so many.
_MOST_SHARDS = 4096

_Chunk = tuple[int, list[Any] | None]


@dataclass(frozen=True)
class DataCache:
    """The folder of `data.cache`, as one process uses it. With no folder, nothing is kept."""

    folder: Location | None
    place: tuple[int, int]
    """This process's number among those that fill the cache at the same time, and their count."""
    should_stop: Callable[[], bool]

    def get_or_compute(self, key: Sequence[Any], compute: Callable[[], Any]) -> Any:
        """Returns a small JSON value from the cache, or computes and stores it. `key` names all that it depends on."""
        memos = Memos(cache_key(key), self.folder, is_kept_on_node=False)
        value = memos.get("value", compute)
        if self.folder is not None:
            memos.publish(self.folder)
        return value


@dataclass(frozen=True)
class MapSpec:
    """A function from examples to arrays, with its cache keys. Of several results, `CachedMap` returns the first."""

    cache_keys: Callable[[], Sequence[Any]]
    """Returns, for each result, JSON values that name all that it depends on, the examples included."""
    encode: Callable[[list[Any]], Sequence[Arrays | None]]
    """Returns a shard for each key, or None for a further one that cannot be made."""
    activity: str
    """What the log calls the work, with {} for the number of examples."""
    blocks: int = TOKEN_BLOCKS
    report: Callable[[Table], None] = lambda table: None
    """Logs what the user should know of the result."""
    reads_ahead: bool = False
    """Whether a thread reads the next chunk meanwhile. That pays if `encode` leaves Python, as a tokenizer does."""


class CachedMap:
    """Applies a `MapSpec` to a split, which gives a `Table`. Examples that come from no file are encoded in memory."""

    def __init__(self, examples: Stream, spec: MapSpec, cache: DataCache) -> None:
        self._examples = examples
        self._spec = spec
        self._cache = cache
        self._blocks = max(spec.blocks, math.ceil(len(examples.survey.blocks) / _MOST_SHARDS))
        self._sizes = examples.chunk_sizes(self._blocks)
        self._sources = sources_of_chunks(examples, self._blocks)
        self._table: Table | None = None
        self._progress: ProgressLog | None = None

    @property
    def table(self) -> Table:
        """The encoded examples. Unless `run` came first, this process does all the missing work."""
        return self.run(Ranks()) if self._table is None else self._table

    def rows_by_source(self) -> dict[str, int]:
        """Returns how many of the table's rows each source of a mixture has given. They lie in that order."""
        rows = dict.fromkeys(self._sources, 0)
        for source, size in zip(self._sources, self.table.shard_sizes, strict=True):
            rows[source] += size
        return rows

    def run(self, ranks: Ranks) -> Table:
        """Encodes the shards that the cache lacks, and maps them all. This is a collective.

        Raises `Stopped` on all ranks if any was asked to stop. The finished shards stay.
        """
        cache = self._cache.folder
        if cache is None or self._examples.key is None:
            chunks = enumerate(self._examples.chunks(self._blocks))
            table = Table([self._encode(number, chunk)[0] or {} for number, chunk in chunks])
        else:
            files = [ShardFiles(cache, cache_key(key, self._sizes)) for key in self._spec.cache_keys()]
            if ranks.is_main:
                self._examples.publish(cache)
            table = self._from_cache(files, ranks)
        self._spec.report(table)
        self._table = table
        return table

    def _from_cache(self, files: list[ShardFiles], ranks: Ranks) -> Table:
        wanted, count = files[0], len(self._sizes)
        shards = {number: arrays for number in wanted.numbers() if (arrays := self._read(wanted, number))}
        missing = [number for number in range(count) if number not in shards]
        lacking = sorted({number for each in ranks.all_gather_values(missing) for number in each})
        if not lacking:
            return Table([shards[number] for number in range(count)])

        if ranks.world_size > 1:
            own = lacking[ranks.rank :: ranks.world_size]
        else:  # peers outside a group may have seen other shards missing, so the share must not depend on that
            rank, processes = self._cache.place
            own = [number for number in missing if number % processes == rank]
        # In the second round, a peer's shards are still missing if it was lost, or if its cache is a disk of its own.
        for is_first_round in (True, False):
            is_stopped = False
            try:
                self._encode_shards(files, set(own if is_first_round else missing))
            except Stopped:
                is_stopped = True
            if any(ranks.all_gather_values(is_stopped)):
                raise Stopped("stopped on request")
            shards |= {number: arrays for number in missing if (arrays := self._read(wanted, number))}
            missing = [number for number in missing if number not in shards]
        if missing:
            raise StorageError(f"{self._cache.folder} did not keep what was written to it. Check data.cache.")
        return Table([shards[number] for number in range(count)])

    def _read(self, files: ShardFiles, number: int) -> Arrays | None:
        self._cache.should_stop()  # which tells the supervisor that this process is making progress
        return files.read(number)

    def _encode_shards(self, files: list[ShardFiles], numbers: Collection[int]) -> None:
        """Encodes and stores those of the shards that no other process stores first."""
        if not numbers:
            return
        activity = self._spec.activity.replace("{}", f"{len(self._examples):,}", 1)
        if self._progress is None:
            log.info("%s.", activity)
            self._progress = ProgressLog()
        chunks = self._chunks(files[0], numbers)
        with background_pool(1, "podtrain-reader") as pool:
            for number, chunk in _read_ahead(chunks, pool) if self._spec.reads_ahead else chunks:
                if self._cache.should_stop():
                    raise Stopped("stopped on request")
                if chunk is None:
                    continue
                # The wanted shard is stored last, so that its presence shows that the others are there too.
                for each, arrays in reversed(list(zip(files, self._encode(number, chunk), strict=True))):
                    if arrays:
                        each.write(number, arrays)
                self._progress.update("%s: shard %d of %d.", activity, number + 1, len(self._sizes))

    def _encode(self, number: int, chunk: list[Any]) -> Sequence[Arrays | None]:
        with naming_source(self._sources[number]):
            return self._spec.encode(chunk)

    def _chunks(self, files: ShardFiles, numbers: Collection[int]) -> Iterator[_Chunk]:
        """Yields each shard's number with its examples, or with None if it is not to be encoded here."""
        reading, examples = self._examples.start()
        for number, size in enumerate(self._sizes[: max(numbers) + 1]):
            if number not in numbers or files.has(number):
                collections.deque(itertools.islice(examples, size), maxlen=0)
                yield number, None
                continue
            chunk = list(itertools.islice(examples, size))
            reading.check_unchanged()
            is_last = number == len(self._sizes) - 1
            if len(chunk) < size or (is_last and list(itertools.islice(examples, 1))):
                raise InputError(
                    "The data gave another number of examples than when it was counted. If a task of your own reads "
                    "it, stream() must give the same ones each time, or stream_key() must name what they depend on."
                )
            yield number, chunk


def _read_ahead(chunks: Iterator[_Chunk], pool: Executor) -> Iterator[_Chunk]:
    coming = pool.submit(next, chunks, None)
    while chunk := coming.result():
        coming = pool.submit(next, chunks, None)
        yield chunk
