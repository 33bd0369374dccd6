"""The base class for a task of your own whose data is streamed, encoded once and memory-mapped."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from train_entry.cache.cached_map import MODEL_BLOCKS, CachedMap, MapSpec
from train_entry.data.encoded import Arrays, ragged
from train_entry.data.streams import Examples
from train_entry.errors import InputError
from train_entry.tasks.base import Task
from train_entry.tasks.encoded import EncodedSplit
from train_entry.tasks.specs import StreamingSpec


class EncodedExamples(EncodedSplit, Sequence[dict[str, Any]]):
    """A split whose items are the dicts that `encode_chunk` made, with NumPy values."""

    def __getitem__(self, index: Any) -> Any:
        return {name: column[index] for name, column in self.table.columns.items()}

    def lengths(self, field: str) -> np.ndarray:
        """Returns the length of a field in each example, without reading its values."""
        return self.table[field].lengths


class StreamingTask(StreamingSpec, Task):
    """A task that defines `stream`, `encode_chunk` and `encoding_key` in place of `read` and `encode`."""

    def encode_chunk(self, examples: list[Any]) -> Sequence[Mapping[str, Any]]:
        """Returns a dict of numbers or arrays for each example. Only an array's first dimension may vary."""
        raise NotImplementedError(f"{type(self).__name__} must define encode_chunk().")

    def encoding_key(self) -> Any:
        """Returns JSON values that name what `encode_chunk` depends on besides the keys, such as a vocabulary."""
        raise NotImplementedError(f"{type(self).__name__} must define encoding_key().")

    def stream_key(self) -> Any:
        """Returns JSON values that name what `stream` depends on besides the keys, such as the object's attributes."""
        return None

    def reading_keys(self) -> Any:
        return [super().reading_keys(), self.stream_key()]

    def encode(self, examples: Examples, training: bool) -> EncodedExamples:
        stream = self.as_stream(examples)
        encoder = MapSpec(
            cache_keys=lambda: [[stream.key, self.encoding_key()]],
            encode=lambda chunk: [self._columns(chunk)],
            activity="Encoding {} examples",
            blocks=MODEL_BLOCKS,
        )
        return EncodedExamples(CachedMap(stream, encoder, self.context.cache))

    def precompute(self, data: EncodedExamples, examples: Examples, training: bool) -> EncodedExamples:
        data.encoding.run(self.context.ranks)
        return data

    def _columns(self, examples: list[Any]) -> Arrays:
        rows, place = self.encode_chunk(examples), f"{type(self).__name__}.encode_chunk"
        if len(rows) != len(examples) or any(row.keys() != rows[0].keys() for row in rows):
            raise InputError(f"{place} must return one dict for each example, all with the same fields.")
        arrays: Arrays = {}
        for field in rows[0]:
            values = [np.asarray(row[field]) for row in rows]
            if "." in field or any(value.dtype.kind not in "biuf" for value in values):
                raise InputError(f"{place}: the field {field!r} must hold numbers, and have no dot in its name.")
            if values[0].ndim == 0:
                arrays[field] = np.stack(values)
            else:
                # An empty list has no type or width of its own.
                filled = [value for value in values if len(value)] or [np.zeros(0, np.int64)]
                arrays |= ragged(field, np.concatenate(filled), np.array(list(map(len, values))))
        return arrays
