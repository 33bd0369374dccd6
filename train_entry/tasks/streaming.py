"""The spec of a task whose data is streamed, and not held in memory. This module imports no torch."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from train_entry.config.experiment import cache_of
from train_entry.config.loop import FileData
from train_entry.config.section import DataPath, paths_in
from train_entry.data.cards import check_loader_options
from train_entry.data.files import data_files
from train_entry.data.streams import Examples, Source, Stream
from train_entry.importing import source_digest
from train_entry.storage import Location
from train_entry.storage.cache import remembered_digest
from train_entry.tasks.base import Splits, TaskSpec

READER_VERSION = 2
"""Part of every cache key. Raise it with any change to the examples that a file gives, or to how they are encoded."""

_SPLIT_KEYS = {"train", "val", "test", "split_column", "val_fraction", "split_seed"}
_KEYS_AFTER_READING = {"workers", "cache"}
_KEYS_AFTER_READING_OF_BUILT_IN_TASKS = {"max_length", "mask_probability", "label_names", "joint_dim"}


class StreamingSpec(TaskSpec):
    """A task whose `read` gives a `Stream`. Its counts are cached, so that only a first start reads the files."""

    survey_cache: Location | None = None
    """`data.cache`, in a process that trains. A mere check of the data must not need the run's store."""

    @property
    def has_tokenizer(self) -> bool:
        """Whether the task `Tokenizes`, so that `validate --data` can show pieces and lengths."""
        return False

    @property
    def is_lenient(self) -> bool:
        """Whether doubtful data is read with a warning, and not refused."""
        return isinstance(self.data_keys, FileData) and bool(self.data_keys.lenient)

    def stream(self, path: Any, labelled: bool) -> Iterable[Any]:
        """Yields the examples at a `DataPath`, the same ones at every call."""
        raise NotImplementedError(f"{type(self).__name__} must define stream().")

    def gold(self, example: Any) -> Sequence[str | None]:
        """Returns an example's labels as its file spells them: one for a text, or one for each word."""
        return ()

    def content(self, example: Any) -> Any:
        """Returns what the model sees of an example, as JSON values."""
        return example

    def sample(self, example: Any) -> dict[str, Any]:
        """Returns an example's input as `validate --data` shows it."""
        return self.shown(example)

    def size(self, example: Any) -> int:
        """Returns roughly how many characters or numbers an example holds, which keeps shards small."""
        return 0

    def reading_keys(self) -> Any:
        """Returns the values outside the `data` section that `stream` depends on."""
        if not self._is_own:
            return None
        return [source_digest(type(self)), self.model_keys.model_dump(mode="json"), self.experiment.seed]

    def paths_read(self, path: Any) -> dict[str, Location]:
        """Returns, by name, the paths that `stream` reads for the value of a data key."""
        return {"": path}

    def stored_label_names(self, path: Any) -> list[str] | None:
        """Returns the names that a data set's description gives to its integer labels."""
        return None

    def example_of(self, value: Any, number: int) -> Any:
        """Returns the example for item `number` of a list that a program has given, such as a plain text."""
        return value

    def read(self, path: Any, labelled: bool = True) -> Examples:
        config = self.data_keys
        ignored = _SPLIT_KEYS | _KEYS_AFTER_READING | (set() if self._is_own else _KEYS_AFTER_READING_OF_BUILT_IN_TASKS)
        keys = config.model_dump(mode="json", exclude=ignored, exclude_defaults=True)
        for named in paths_in(config):
            if isinstance(named.path, DataPath) and named.key[0] not in ignored:
                keys[str(named.key)] = [remembered_digest(file, self.survey_cache) for file in data_files(named.path)]
        files = {key: data_files(each) for key, each in self.paths_read(path).items()}
        for each in self.paths_read(path).values() if isinstance(config, FileData) else ():
            check_loader_options(each, config.model_dump(exclude_defaults=True), self.is_lenient)
        split_column = config.split_column_for(path, labelled)
        counts = {key: len(each) for key, each in files.items()}
        settings = [READER_VERSION, self.experiment.task, keys, self.reading_keys(), labelled, split_column]
        source = Source(
            functools.partial(self.stream, path, labelled),
            self,
            [file for each in files.values() for file in each],
            [*settings, counts],
            self.survey_cache,
            self.stored_label_names(path) if labelled else None,
            is_kept_on_node=not self._is_own,  # an object's attributes may differ between runs of one class
            is_lenient=self.is_lenient,
        )
        return Stream(source)

    def as_stream(self, examples: Examples) -> Stream:
        """Returns the examples as a stream, which those of a list become without being cached."""
        return examples if isinstance(examples, Stream) else Stream(Source(lambda: examples, self))

    @property
    def _is_own(self) -> bool:
        return self.experiment.has_own_task


def training_splits(spec: TaskSpec) -> Splits:
    """Returns the splits for a start of the run, which may find their counts in `data.cache`."""
    if isinstance(spec, StreamingSpec):
        spec.survey_cache = cache_of(spec.experiment)
    return spec.splits()
