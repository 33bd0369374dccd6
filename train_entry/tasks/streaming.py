"""Opens a task's data files as a stream, under a cache key that names all that its examples depend on."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from train_entry.config.loop import FileData
from train_entry.config.section import DataPath, paths_in
from train_entry.data.cards import check_loader_options, class_labels
from train_entry.data.files import data_files
from train_entry.data.streams import Source, Stream
from train_entry.storage.cache import remembered_digest

if TYPE_CHECKING:
    from train_entry.tasks.specs import StreamingSpec

READER_VERSION = 3
"""Part of every cache key. Raise it with any change to the examples that a file gives, or to how they are encoded."""

_SPLIT_KEYS = {"train", "val", "test", "split_column", "val_fraction", "split_seed"}
_KEYS_AFTER_READING = {"workers", "cache"}
_KEYS_AFTER_READING_OF_BUILT_IN_TASKS = {"max_length", "mask_probability", "label_names", "joint_dim"}


def open_stream(spec: StreamingSpec, path: Any, labelled: bool) -> Stream:
    """Returns the examples that `spec.stream` yields for the value of a data key. No file is parsed yet."""
    config, paths, label_columns = spec.data_keys, spec.paths_read(path), spec.label_columns()
    keys = _keys_that_affect_reading(spec)
    files = {name: data_files(each) for name, each in paths.items()}
    if isinstance(config, FileData):
        for each in paths.values():
            check_loader_options(each, config.model_dump(exclude_defaults=True), spec.is_lenient)
    split_column = config.split_column_for(path, labelled)
    file_counts = {name: len(each) for name, each in files.items()}
    source = Source(
        functools.partial(spec.stream, path, labelled),
        spec,
        [file for each in files.values() for file in each],
        [READER_VERSION, spec.experiment.task, keys, spec.reading_keys(), labelled, split_column, file_counts],
        spec.survey_cache,
        class_labels(path, label_columns[0]) if labelled and label_columns else None,
        is_kept_on_node=not spec.experiment.has_own_task,  # an object's attributes may differ between runs of a class
        is_lenient=spec.is_lenient,
    )
    return Stream(source)


def _keys_that_affect_reading(spec: StreamingSpec) -> dict[str, Any]:
    """Returns the `data` keys that decide which examples a file gives. A path among them stands for its content."""
    ignored = _SPLIT_KEYS | _KEYS_AFTER_READING
    if spec.data_keys.named_sources:
        ignored |= {"sources"}
    if not spec.experiment.has_own_task:
        ignored |= _KEYS_AFTER_READING_OF_BUILT_IN_TASKS
    keys: dict[str, Any] = spec.data_keys.model_dump(mode="json", exclude=ignored, exclude_defaults=True)
    for named in paths_in(spec.data_keys):
        if isinstance(named.path, DataPath) and named.key[0] not in ignored:
            keys[str(named.key)] = [remembered_digest(file, spec.survey_cache) for file in data_files(named.path)]
    return keys
