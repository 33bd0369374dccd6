"""Turns what a program gives to `Trainer.evaluate` or `Trainer.predict` into the task's examples."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from train_entry.config.section import DataPath
from train_entry.data.splits import Subset
from train_entry.data.streams import Examples, Stream
from train_entry.data.tables.frames import is_frame, write_frame
from train_entry.data.token_files.pairs import Corpus
from train_entry.errors import InputError
from train_entry.runs.starting.pinning import pinned_path
from train_entry.storage.scratch import scratch_folder
from train_entry.tasks.base import StreamingSpec, Task, examples_of

Data = str | os.PathLike[str] | Examples | Any
"""The name of a split, a path, a list, a pandas DataFrame or a `datasets.Dataset`."""


@contextlib.contextmanager
def given_examples(task: Task, data: Data, labelled: bool) -> Iterator[Examples]:
    """Yields the examples in `data`. Whatever is given to a task of the user's own is taken for its examples."""
    if isinstance(data, str) and data in ("train", "val", "test"):
        yield examples_of(task, None, data, labelled)
    elif isinstance(data, str | os.PathLike):
        path = DataPath(os.fspath(data)).resolved(None, task.experiment.storage.endpoint_url)
        yield examples_of(task, pinned_path(path, dict(task.context.revisions)), "", labelled)
    elif (
        task.experiment.has_own_task
        or not isinstance(task, StreamingSpec)
        or isinstance(data, Stream | Subset | Corpus)
    ):
        yield data
    elif isinstance(data, Mapping):
        raise InputError("A dict is not a list of examples. Give one dict for each row, or make it a DataFrame.")
    else:
        rows = data if is_frame(data) else list(data)
        if is_frame(rows) or (rows and isinstance(rows[0], Mapping)):
            with scratch_folder() as folder:
                yield examples_of(task, DataPath(write_frame(rows, folder).url), "", labelled)
        else:
            yield _of_values(task, rows, labelled)


def _of_values(task: StreamingSpec, values: Any, labelled: bool) -> Examples:
    examples = [task.example_of(value, number) for number, value in enumerate(values, start=1)]
    are_plain = any(example is not value for example, value in zip(examples, values, strict=True))
    if labelled and (are_plain or not examples):
        raise InputError("Scores need examples with labels. Give a table, or one dict for each row, or call predict.")
    return examples
