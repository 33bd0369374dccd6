"""Finds the tokens in a task's targets that the base has not learnt to write, whose rows train beside an adapter."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from train_entry.console import ProgressLog, log
from train_entry.data.splits import Subset
from train_entry.data.streams import Examples, Stream
from train_entry.data.token_files.pairs import corpus_of
from train_entry.errors import listed, quoted
from train_entry.models.generation.settings import as_list
from train_entry.models.language.untrained import UntrainedRows
from train_entry.storage.records import digest
from train_entry.tasks.base import Draw, encode_split
from train_entry.tasks.transformer.task import TransformerTask

_EXAMPLES_AT_ONCE = 1024


def untrained_targets(task: TransformerTask, model: Any, examples: Examples, stop_ids: Sequence[int]) -> list[int]:
    """Returns the targets of the examples whose rows are untrained, or which end a text and the model does not stop on.

    The task's `batch` must return a `TextBatch`.
    """
    if not (task.context.build.trains_untrained_targets and examples):
        return []
    new_ends = set(stop_ids) - set(as_list(model.generation_config.eos_token_id))
    projection = model.get_output_embeddings()
    rows = None if projection is None else UntrainedRows(projection.weight, task.tokenizer)
    if rows and not rows.exist():
        rows = None
    if not (rows or new_ends):
        return []
    targets = _distinct_targets(task, examples)
    if ids := sorted({*(rows.among(targets) if rows else ()), *(new_ends & targets)}):
        tokens = listed(map(quoted, task.tokenizer.convert_ids_to_tokens(ids)))
        log.info("The base has not learnt to write %s, so those rows train beside the adapter.", tokens)
    return ids


def _distinct_targets(task: TransformerTask, examples: Examples) -> set[int]:
    """Returns the ids in the targets of all the examples. They are kept in `data.cache`."""
    if key := _examples_key(examples):
        cache_key = ["target ids", key, *task.tokenizing_keys()]
        return set(task.context.cache.get_or_compute(cache_key, lambda: _target_ids(task, examples)))
    return set(_target_ids(task, examples))


def _examples_key(examples: Examples) -> Any:
    """Returns JSON values that tell these examples from others, or None if they come from no file."""
    if (corpus := corpus_of(examples)) is None:
        return examples.key if isinstance(examples, Stream) else None
    files = [[file.data.url, file.data.version()] for file in corpus.files]
    chosen = digest(examples.indices.tobytes()) if isinstance(examples, Subset) else None
    return [files, digest(corpus.lengths.tobytes()), chosen]


def _target_ids(task: TransformerTask, examples: Examples) -> list[int]:
    """Reads all the examples, and returns the ids that are among their targets."""
    with _without_warnings():  # which the run gives when it encodes the data for training
        data = encode_split(task, examples, training=True)
    # A model may have more rows than its tokenizer has tokens.
    is_target, progress = np.zeros(max(len(task.tokenizer), task.vocabulary_size), bool), ProgressLog()
    for start in range(0, len(data), _EXAMPLES_AT_ONCE):
        task.context.check_not_stopped()
        batch = task.batch(data, Draw(np.arange(start, min(start + _EXAMPLES_AT_ONCE, len(data))), 0))
        is_target[batch.tokens.ids.numpy()[batch.is_target]] = True
        progress.update("Looking for tokens that the base has not learnt: %d%%.", 100 * start // len(data))
    return np.flatnonzero(is_target).tolist()


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    def is_no_warning(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING

    log.addFilter(is_no_warning)
    try:
        yield
    finally:
        log.removeFilter(is_no_warning)
