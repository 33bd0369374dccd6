"""The interface between a task and the loop: the model, its batches, its loss and its scores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from train_entry.data.streams import Examples, Stream
from train_entry.errors import InputError
from train_entry.models.adaptations import UNADAPTED, Adaptations
from train_entry.scorers.calling import ScorerRow
from train_entry.tasks.specs import Splits, StreamingSpec, TaskSpec

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

    from train_entry.cache.cached_map import CachedMap
    from train_entry.context import Context
    from train_entry.data.encoded import Table
    from train_entry.data.mixing.streams import Mixture
    from train_entry.tasks.encoded import ColumnMaker, EncodedSplit
    from train_entry.tasks.objective import Batch, Objective
    from train_entry.tasks.step import Step

M = TypeVar("M", bound="nn.Module")
Statistics = dict[str, Any]


@dataclass(frozen=True)
class Draw:
    """The indices of a batch's examples. `epoch` is None outside training, where nothing may be random."""

    indices: np.ndarray
    epoch: int | None = None
    step: int | None = None
    """The steps that are done. It tells a row's draws apart where an epoch of `data.sources` has it several times."""


class Task(TaskSpec):
    """A model, its data and its loss.

    Every process builds its own task, so each method must give the same result in all of them. Torch's random
    numbers are seeded for `build_model`, `prepare_step`, `forward` and `losses`.
    """

    context: Context
    """The ranks, the device and the cache. It is set before any method below is called."""
    adaptations: Adaptations = UNADAPTED
    """What podtrain has done to the model that trains, such as LoRA or sharding."""

    def setup(self, splits: Splits) -> None:
        """Learns what the model's shape depends on, such as labels or a vocabulary."""

    def build_model(self) -> nn.Module:
        """Returns the model with its initial weights, on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} must define build_model().")

    def continue_from(self, folder: Path, splits: Splits) -> nn.Module:
        """Returns the saved model of `train.init_from`. It is called instead of `setup` and `build_model`."""
        self.setup(splits)
        return load_weights(self.build_model(), folder)

    def encode(self, examples: Examples, training: bool) -> Any:
        """Returns a split in the form that `batch` draws from. It does work such as tokenizing, once per split."""
        return examples

    def precompute(self, data: Any, examples: Examples, training: bool) -> Any:
        """Returns the result of `encode`, completed by work that the ranks divide and `data.cache` keeps.

        Of the hooks that prepare a run, only this one may use collectives.
        """
        return data

    def encode_for_prediction(self, examples: Examples) -> Any:
        """Returns the examples as `batch` draws from them for `predictions`. This is a collective."""
        return encode_split(self, examples, training=False)

    def lengths(self, data: Any) -> np.ndarray | None:
        """Returns each example's token count, for `train.max_tokens`, balanced micro-batches and throughput."""
        return None

    def source_sizes(self, data: Any, examples: Mixture) -> Mapping[str, int]:
        """Returns how many of the examples in `data` come from each of `data.sources`, which lie there end to end."""
        if len(data) != len(examples):
            raise InputError(
                f"data.sources: {type(self).__name__} encodes {len(examples):,} rows as {len(data):,} examples, so it "
                "must define source_sizes()."
            )
        return {name: len(part) for name, part in examples.parts.items()}

    def batch(self, data: Any, draw: Draw) -> Any:
        """Returns the drawn examples as tensors, in any nesting of tuples, lists and dicts. `draw` is never empty."""
        return self.context.collate([data[index] for index in draw.indices.tolist()])

    def used_rows(self, model: Any, data: Any) -> Mapping[nn.Embedding, np.ndarray]:
        """Returns, for each embedding table, every id that training on `data` can look up.

        This is only for speed. Name no table whose weight is used in another way, such as by a tied head.
        """
        return {}

    def prepare_step(self, model: Any, step: Step) -> Mapping[int, Any]:
        """Sees the whole batch, and returns what `counts`, `forward` and `losses` get for each of `step.micro_batches`.

        Every process calls it, even one without a micro-batch. `step.map` runs the model without gradients, and
        `step.gather` exchanges the results. In validation, each batch is a step of its own with one micro-batch.
        """
        return step.micro_batches

    def loss_weights(self, done: float | None) -> dict[str, float]:
        """Returns the weight of each loss term. `done` is the fraction of the run so far, or None in validation."""
        return {"loss": 1.0}

    def counts(self, batch: Any) -> Mapping[str, float]:
        """Returns what each loss term's sum is divided by: a count or a sum of weights, from the batch alone."""
        raise NotImplementedError(f"{type(self).__name__} must define counts().")

    def forward(self, model: Any, batch: Any) -> Any:
        """Runs the model on a batch, and returns the output that `losses` and `statistics` take."""
        raise NotImplementedError(f"{type(self).__name__} must define forward().")

    def losses(self, output: Any, batch: Any) -> Mapping[str, Tensor]:
        """Returns each term's sum over the batch, never its mean: the loop divides by the count over all ranks."""
        raise NotImplementedError(f"{type(self).__name__} must define losses().")

    def statistics(self, model: Any, output: Any, batch: Any) -> Statistics:
        """Returns what `scores` needs of a batch, as values that merge with `+`: numbers, arrays, lists, Counters."""
        return {}

    def scores(self, statistics: Statistics, losses: Mapping[str, float]) -> Mapping[str, float]:
        """Returns the metrics, from the merged statistics and the mean losses."""
        return {}

    def scorer_rows(self, data: Any, examples: Examples) -> Mapping[int, ScorerRow]:
        """Returns the rows that `validation.scorers` get, by their indices in `data`, which `examples` gave."""
        raise NotImplementedError(f"{type(self).__name__} must define scorer_rows().")

    def predictions(self, model: Any, batch: Any) -> list[dict[str, Any]]:
        """Returns one JSON object for each example of the batch."""
        raise InputError(f"The task {self.experiment.task} makes no predictions.")

    def complete_prediction(self, example: Any, prediction: dict[str, Any]) -> dict[str, Any]:
        """Returns the prediction with what only the example itself can tell, such as offsets in its text."""
        return prediction

    def hidden_size(self, model: Any) -> int | None:
        """Returns the model's width, which the noam schedule scales by."""
        return getattr(getattr(model, "config", None), "hidden_size", None)

    def save(self, model: Any, folder: Path) -> None:
        """Writes model.safetensors, and all that `load` needs, to an empty folder."""
        from safetensors.torch import save_model

        save_model(model, str(folder / "model.safetensors"))

    def attachments(self) -> Mapping[str, Path]:
        """Returns local files that never change and belong beside what `save` writes, by their names there."""
        return {}

    def load(self, folder: Path) -> nn.Module:
        """Returns the saved model. It is called instead of `setup`, which by default it runs on the training data."""
        if type(self).setup is not Task.setup:
            self.setup(self.splits())
        return load_weights(self.build_model(), folder)


class HeadTask(StreamingSpec, Task):
    """A task whose model has a head for labels or numbers. It leaves all that concerns them to its `objective`."""

    objective: Objective

    def encoding(self, examples: Stream, more_columns: ColumnMaker) -> CachedMap:
        """Returns the work of encoding a split's inputs, together with the objective's `more_columns`."""
        raise NotImplementedError

    def inputs(self, table: Table, indices: np.ndarray) -> Any:
        """Returns the encoded examples at `indices`, as `logits` takes them."""
        raise NotImplementedError

    def logits(self, model: Any, inputs: Any) -> Tensor:
        """Returns the output of the model's head."""
        raise NotImplementedError

    def encode(self, examples: Examples, training: bool) -> Any:
        return self.objective.encode(self.as_stream(examples))

    def precompute(self, data: EncodedSplit, examples: Examples, training: bool) -> EncodedSplit:
        table = data.encoding.run(self.context.ranks)
        if training and self.model_keys.control == "shuffled_labels":
            self.objective.shuffle_targets(table)
        return data

    def batch(self, data: Any, draw: Draw) -> Batch:
        return self.objective.batch(data, draw.indices, self.inputs(data.table, draw.indices))

    def loss_weights(self, done: float | None) -> dict[str, float]:
        return self.objective.loss_weights(done)

    def counts(self, batch: Batch) -> Mapping[str, float]:
        return self.objective.counts(batch)

    def forward(self, model: Any, batch: Batch) -> Tensor:
        logits = self.logits(model, batch.inputs).to(batch.labels.device)
        return logits.detach() if self.model_keys.is_constant else logits

    def losses(self, output: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        return self.objective.losses(output, batch)

    def statistics(self, model: Any, output: Tensor, batch: Any) -> Statistics:
        return self.objective.statistics(output, batch)

    def scores(self, statistics: Statistics, losses: Mapping[str, float]) -> Mapping[str, float]:
        return self.objective.scores(statistics)

    def scorer_rows(self, data: Any, examples: Examples) -> Mapping[int, ScorerRow]:
        return {
            index: ScorerRow(each.row, each.model_input, self.objective.reference(data, index))
            for index, each in enumerate(examples)
        }

    def predictions(self, model: Any, batch: Any) -> list[dict[str, Any]]:
        return self.objective.predictions(self.forward(model, batch))


def encode_split(task: Task, examples: Examples, training: bool) -> Any:
    """Returns the examples as `Task.batch` draws from them. This is a collective."""
    return task.precompute(task.encode(examples, training=training), examples, training)


def load_weights(model: M, folder: Path) -> M:
    """Loads the folder's model.safetensors into the model, and returns the model."""
    from safetensors import SafetensorError
    from safetensors.torch import load_model

    try:
        load_model(model, str(folder / "model.safetensors"))
    except (RuntimeError, OSError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"The stored weights do not fit this experiment's model. Check its `model` keys. {cause}"
        ) from None
    return model
