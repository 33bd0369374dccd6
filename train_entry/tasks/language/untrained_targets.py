"""Finds the tokens in a task's targets that the base has not learnt to write, whose rows train beside an adapter.

Pretraining gives all the tokens that never occur the same gradient, so their rows in the head end up nearly equal. The
model cannot tell them apart, and no adapter below the head can teach it to.
"""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.console import ProgressLog, log
from train_entry.data.splits import Subset
from train_entry.data.streams import Examples, Stream
from train_entry.data.token_files.pairs import corpus_of
from train_entry.distributed.deferred import values_of
from train_entry.errors import listed, quoted
from train_entry.models.generation.settings import as_list
from train_entry.storage.records import digest
from train_entry.tasks.base import Draw, encode_split
from train_entry.tasks.transformer.task import TransformerTask

# As a share of a usual row's distance from the mean. In SmolLM2, Pythia, T5 and Flan-T5, a reserved token lies within
# 0.04 of another if it is untrained, and otherwise at least 0.17 from all.
_SAME_ROW = 0.1
_SAMPLED_ROWS = 4096
_ROWS_AT_ONCE = 1024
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


class UntrainedRows:
    """The rows of a model's head that are nearly that of an untrained token, the mean row, or zero.

    Untrained tokens are known among the reserved ones: the tokenizer's added tokens, and the rows beyond its last.
    """

    def __init__(self, head: Tensor, tokenizer: Any) -> None:
        self._head = values_of(head).detach()
        sample = self._head[:: max(1, len(head) // _SAMPLED_ROWS)].float()
        self._mean = sample.mean(0)
        self._radius = _SAME_ROW * float((sample - self._mean).norm(dim=1).median())
        reserved = {*tokenizer.added_tokens_decoder, *range(len(tokenizer), len(head))}
        reserved_ids = torch.tensor(sorted(id_ for id_ in reserved if id_ < len(head)), dtype=torch.long)
        self._untrained = self._near(reserved_ids, reserved_ids)

    def exist(self) -> bool:
        """Tells whether the head has any. All rows are compared only with the mean and zero, so this is quick."""
        return bool(len(self._untrained) or self.among(range(len(self._head))))

    def among(self, ids: Collection[int]) -> list[int]:
        """Returns those of `ids` that have such a row."""
        found: list[int] = self._near(torch.tensor(sorted(ids), dtype=torch.long), self._untrained).tolist()
        return found

    def _near(self, candidates: Tensor, others: Tensor) -> Tensor:
        head, mean = self._head, self._mean
        # The mean is taken off, because `cdist` loses digits on long vectors.
        rows = torch.cat([head[others].float(), mean[None], torch.zeros_like(mean)[None]]) - mean
        found = []
        for part in candidates.split(_ROWS_AT_ONCE):
            is_near = torch.cdist(head[part].float() - mean, rows) < self._radius
            is_near[:, : len(others)] &= part[:, None] != others
            found.append(part[is_near.any(1)])
        return torch.cat(found)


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
