"""Plans which examples each step trains on, as a pure function of the experiment and never of the process count."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from train_entry.config.experiment import Experiment
from train_entry.config.loop import Train
from train_entry.errors import InputError
from train_entry.randomness import permutation

PLANNER_VERSION = 1
"""The version that checkpoints store. Any change to the plan needs a new one, with the old one kept."""


@dataclass(frozen=True)
class Epoch:
    """An epoch's order of `examples`, the `bounds` that cut it into batches, and the order of those `batches`."""

    examples: np.ndarray
    bounds: np.ndarray
    batches: np.ndarray


class BatchPlan:
    """The indices of the examples in each step's batch, and in its micro-batches. Steps and epochs count from 0.

    `count` is the number of examples. `lengths` has shape (count,) and holds each one's tokens, or is None for a task
    without tokens.
    """

    def __init__(self, train: Train, seed: int, count: int, lengths: np.ndarray | None) -> None:
        self.seed = seed
        self.count = count
        self.lengths = lengths
        self.shuffle = train.shuffle
        self.max_tokens = train.max_tokens
        self.is_grouped_by_length = train.max_tokens is not None
        if train.max_tokens is None:
            self._bounds = np.append(np.arange(0, count, train.batch_size), count)
            self.steps_per_epoch = len(self._bounds) - 1
        elif lengths is None:
            raise InputError("train.max_tokens: this task's examples have no tokens. Use train.batch_size.")
        elif (longest := int(lengths.max())) > train.max_tokens:
            raise InputError(
                f"train.max_tokens: the longest example has {longest} tokens, more than {train.max_tokens}. "
                "Raise train.max_tokens, or lower data.max_length."
            )
        else:
            self.steps_per_epoch = self._steps_by_tokens(lengths, train.max_tokens)
        self._planned: tuple[int, Epoch] | None = None

    def epoch_of(self, step: int) -> int:
        """Returns the epoch that `step` belongs to."""
        return step // self.steps_per_epoch

    def batch(self, step: int) -> np.ndarray:
        """Returns the indices of the examples in the step's global batch."""
        number, position = divmod(step, self.steps_per_epoch)
        epoch = self.epoch(number)
        batch = epoch.batches[position]
        return epoch.examples[epoch.bounds[batch] : epoch.bounds[batch + 1]]

    def micro_batches(self, step: int, count: int, wanted: Sequence[int]) -> list[np.ndarray]:
        """Cuts the step's batch into `count` micro-batches, and returns the `wanted` ones. Some may be empty."""
        batch = self.batch(step)
        if self.lengths is None:
            return [batch[index::count] for index in wanted]
        # Longest first, dealt back and forth, which loads the micro-batches evenly.
        batch = batch[_longest_first(self.lengths[batch])]
        turn = np.arange(len(batch)) % (2 * count)
        dealt_to = np.minimum(turn, 2 * count - 1 - turn)
        return [batch[dealt_to == index] for index in wanted]

    def epoch(self, number: int) -> Epoch:
        """Returns an epoch's plan, and keeps it until another is asked for."""
        planned = self._planned
        if planned is None or planned[0] != number:
            planned = self._planned = number, self._plan_epoch(number)
        return planned[1]

    def _steps_by_tokens(self, lengths: np.ndarray, max_tokens: int) -> int:
        """Cuts the sorted lengths into batches, and returns their number."""
        self._bounds = _token_bounds(np.sort(lengths)[::-1], max_tokens, self.count)
        return len(self._bounds) - 1

    def _plan_epoch(self, number: int) -> Epoch:
        examples = permutation(self.count, self.seed, "examples", number) if self.shuffle else np.arange(self.count)
        batches = np.arange(self.steps_per_epoch)
        if self.is_grouped_by_length and self.lengths is not None:
            examples = examples[_longest_first(self.lengths[examples])]
            if self.shuffle:
                batches = permutation(self.steps_per_epoch, self.seed, "batches", number)
        return Epoch(examples, self._bounds, batches)


def evaluation_batches(
    count: int, lengths: np.ndarray | None, batch_size: int | None, max_tokens: int | None
) -> list[np.ndarray]:
    """Returns batches of indices that hold every example once, with similar lengths together, within both limits."""
    order = np.arange(count) if lengths is None else _longest_first(lengths)
    if max_tokens is not None and lengths is not None:
        bounds = _token_bounds(lengths[order], max_tokens, batch_size or count)[1:-1].tolist()
    else:
        bounds = list(range(batch_size or 32, count, batch_size or 32))
    return np.split(order, bounds) if count else []


def split_by_tokens(batch: np.ndarray, lengths: np.ndarray, max_tokens: int) -> list[np.ndarray]:
    """Cuts a batch of indices, in its order, into even parts of up to `max_tokens` and one more example.

    Padding does not count. Full parts would leave remainders of every size, and oneDNN keeps a plan for each size.
    """
    ends = lengths[batch].cumsum(dtype=np.int64)
    count = -(-ends[-1] // max_tokens)
    bounds = np.searchsorted(ends, ends[-1] * np.arange(1, count) / count, side="right")
    return [part for part in np.split(batch, bounds) if len(part)]


def default_micro_batches(experiment: Experiment, processes: int) -> int:
    """Returns the `train.micro_batches` of a run that sets none, and first starts on so many processes.

    An elastic job gets up to four for each process, so that the load stays even when some are away.
    """
    cluster, batch_size = experiment.cluster_config, experiment.train.batch_size
    if not cluster.is_elastic:
        return cluster.world_size if cluster.world_size > 1 else processes
    return cluster.world_size * (max(1, min(4, batch_size // cluster.world_size)) if batch_size else 4)


def total_steps(train: Train, steps_per_epoch: int) -> int:
    """Returns the length of the run in steps."""
    return train.max_steps or (train.epochs or 1) * steps_per_epoch


def _longest_first(lengths: np.ndarray) -> np.ndarray:
    """Returns the indices that sort `lengths` downwards, keeping the order of equal ones."""
    longest = int(lengths.max(initial=0))
    # NumPy sorts 16-bit keys in linear time.
    return np.argsort((longest - lengths).astype(np.uint16 if longest < 2**16 else np.int64), kind="stable")


def _token_bounds(descending: np.ndarray, max_tokens: int, max_examples: int) -> np.ndarray:
    """Returns where to cut sorted lengths so that no batch passes either limit, even when it is padded."""
    bounds = [0]
    while bounds[-1] < len(descending):
        bounds.append(bounds[-1] + min(max_examples, max(1, max_tokens // max(1, int(descending[bounds[-1]])))))
    return np.minimum(bounds, len(descending))
