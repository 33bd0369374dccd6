"""The interface between a task and the loop. This module imports no torch, so the launcher can check experiments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from train_entry.config.experiment import Experiment, cache_of
from train_entry.config.loop import DataSection, FileData, Mode
from train_entry.config.section import DataPath, KeyProblem, Section
from train_entry.data.streams import Examples, Source, Stream
from train_entry.errors import InputError, quoted, suggestion
from train_entry.importing import source_digest
from train_entry.models.adaptations import UNADAPTED, Adaptations
from train_entry.models.config import TransformerModel
from train_entry.storage import Location
from train_entry.tasks.row_examples import RowExample
from train_entry.tasks.streaming import open_stream

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

    from train_entry.cache.cached_map import CachedMap
    from train_entry.context import Context
    from train_entry.data.encoded import Table
    from train_entry.tasks.encoded import ColumnMaker, EncodedSplit
    from train_entry.tasks.objective import Batch, Objective
    from train_entry.tasks.step import Step

M = TypeVar("M", bound="nn.Module")
Statistics = dict[str, Any]


@dataclass(frozen=True)
class Splits:
    """The examples for training, validation and testing."""

    train: Examples
    val: Examples | None = None
    test: Examples | None = None


@dataclass(frozen=True)
class Draw:
    """The indices of a batch's examples. `epoch` is None outside training, where nothing may be random."""

    indices: np.ndarray
    epoch: int | None = None


class TaskSpec:
    """The half of a task that needs no torch: its keys, its metrics and its data files."""

    Model: ClassVar[type[Section]] = Section
    Data: ClassVar[type[DataSection]] = DataSection
    defaults: ClassVar[Mapping[str, Any]] = {}
    """The task's default values for keys of any section, which the experiment's own values override."""
    can_distill: ClassVar[bool] = False
    needs_micro_batches: ClassVar[bool] = False
    """Whether the loss compares the examples of a micro-batch, so that `train.micro_batches` must be set."""

    experiment: Experiment
    model_keys: Any
    """The experiment's `model` section, as a `Model`."""
    data_keys: Any
    """The experiment's `data` section, as a `Data`."""

    def bound_to(self, experiment: Experiment) -> Self:
        """Gives the task its experiment. It is called first, which leaves the constructor free for a task's own use."""
        self.experiment, self.model_keys, self.data_keys = experiment, experiment.model, experiment.data
        return self

    def metrics(self) -> dict[str, Mode]:
        """Returns the names of the metrics besides `loss`, and whether each is better at its min or its max."""
        return {}

    def read(self, path: Any, labelled: bool = True) -> Examples:
        """Returns the examples at a `DataPath`: `data.train` (None if unset), `val`, `test` or `--data`.

        Labels are not needed when `labelled` is false.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read() or splits().")

    def splits(self) -> Splits:
        """Returns the training and validation examples, and any test rows that the same files hold."""
        from train_entry.data.splits import split  # which imports numpy, too slow for `--help`

        return Splits(*split(self.data_keys, self.read))

    def describe(self, examples: Examples) -> dict[str, Any]:
        """Returns facts about a split, beyond its size, for `podtrain validate --data`."""
        return {}

    def shown(self, example: Any) -> dict[str, Any]:
        """Returns the fields of an example that are printed beside its prediction."""
        return {}

    def logged_predictions(self, examples: Examples) -> int:
        """Returns for how many of these validation examples a prediction is logged."""
        return self.experiment.validation.examples or 0

    def check(self) -> None:
        """Raises `KeyProblem` for keys that do not fit together."""
        if self.experiment.distill and not self.can_distill:
            raise KeyProblem("distill", "this task cannot learn from a teacher. A classifier or a tagger can.")
        validation = self.experiment.validation
        known = ["loss", *self.metrics()]
        if validation.answer_pattern and "exact_match" not in known:
            raise KeyProblem("validation.answer_pattern", "this task has no metric exact_match. Remove the key.")
        if validation.on_train:
            known += [f"train_{name}" for name in known]
        if validation.metric not in known and not (validation.mode and self.experiment.has_own_task):
            problem = f"this task has no metric {quoted(validation.metric)}. {suggestion(validation.metric, known)}"
            raise KeyProblem("validation.metric", problem)

    def check_data(self, splits: Splits) -> None:
        """Raises `InputError` for data that can be read, but on which training cannot succeed."""

    def check_can_be_scored(self, examples: Examples) -> None:
        """Raises `InputError` for examples whose labels seem to be withheld."""

    def sweep_overrides(self, space: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        """Returns keys that let the first trial of a sweep fill `data.cache` for all the others."""
        return {}


class StreamingSpec(TaskSpec):
    """The spec of a task whose examples are streamed from files. Their counts are cached after the first start.

    The defaults of `gold`, `content`, `sample` and `size` know a `RowExample`, and see nothing inside any other.
    """

    survey_cache: Location | None = None
    """`data.cache`, in a process that trains. A mere check of the data must not need the run's store."""

    @property
    def has_tokenizer(self) -> bool:
        """Whether the task `Tokenizes`, so that `validate --data` can show pieces and lengths."""
        return isinstance(self.model_keys, TransformerModel)

    @property
    def is_lenient(self) -> bool:
        """Whether doubtful data is read with a warning, and not refused."""
        return isinstance(self.data_keys, FileData) and bool(self.data_keys.lenient)

    def stream(self, path: Any, labelled: bool) -> Iterable[Any]:
        """Yields the examples at a `DataPath`, the same ones at every call."""
        raise NotImplementedError(f"{type(self).__name__} must define stream().")

    def gold(self, example: Any) -> Sequence[str | None]:
        """Returns an example's labels as its file spells them: one for a text, or one for each word."""
        return example.labels if isinstance(example, RowExample) else ()

    def content(self, example: Any) -> Any:
        """Returns what the model sees of an example, as JSON values."""
        return (example.features or example.texts) if isinstance(example, RowExample) else example

    def shown(self, example: Any) -> dict[str, Any]:
        """Returns the cells of the example's `row`, if it was read from one."""
        return getattr(getattr(example, "row", None), "cells", {})

    def sample(self, example: Any) -> dict[str, Any]:
        """Returns an example's input as `validate --data` shows it."""
        return example.as_dict() if isinstance(example, RowExample) else self.shown(example)

    def size(self, example: Any) -> int:
        """Returns roughly how many characters or numbers an example holds, which keeps shards small."""
        return example.size if isinstance(example, RowExample) else 0

    def reading_keys(self) -> Any:
        """Returns the values outside the `data` section that `stream` depends on."""
        if not self.experiment.has_own_task:
            return None
        return [source_digest(type(self)), self.model_keys.model_dump(mode="json"), self.experiment.seed]

    def paths_read(self, path: Any) -> dict[str, Location]:
        """Returns, by name, the paths that `stream` reads for the value of a data key."""
        return {"": path}

    def label_columns(self) -> list[str]:
        """Returns the columns that hold labels. There are none in an experiment that predicts no labels."""
        return []

    def example_of(self, value: Any, number: int) -> Any:
        """Returns the example for item `number` of a list that a program has given, such as a plain text."""
        return value

    def read(self, path: Any, labelled: bool = True) -> Examples:
        return open_stream(self, path, labelled)

    def as_stream(self, examples: Examples) -> Stream:
        """Returns the examples as a stream. Those of a list are not cached."""
        return examples if isinstance(examples, Stream) else Stream(Source(lambda: examples, self))


class TransformerSpec(StreamingSpec):
    """The spec of a task whose `Model` is a `TransformerModel`."""

    defaults: ClassVar[Mapping[str, Any]] = {"optimizer": {"lr": 5e-5}}

    def check(self) -> None:
        """Refuses keys that do not name a model and a tokenizer that fit the `train` section."""
        model, train = self.model_keys, self.experiment.train
        if model.pretrained is None and train.init_from is None:
            if model.lora:
                raise KeyProblem("model.lora", "it adapts a pretrained model. Name one in model.pretrained.")
            if "model_type" not in model.config:
                raise KeyProblem("model.pretrained", "name a model, or give model.config.model_type for a new one.")
            if model.tokenizer is None:
                raise KeyProblem("model.tokenizer", "a model from scratch needs a tokenizer. Name one.")
        if getattr(model, "control", None) == "random_encoder" and train.init_from:
            raise KeyProblem("model.control", "random weights would replace those of train.init_from. Remove one key.")
        if model.dtype == "bf16" and train.precision == "fp16":
            raise KeyProblem("model.dtype", "bf16 weights cannot be used with train.precision: fp16. Use bf16 there.")
        super().check()


class CorpusSpec(TransformerSpec):
    """The spec of a task whose data is token files, or else what its `stream` reads."""

    def read(self, path: DataPath, labelled: bool = True) -> Examples:
        """Returns a `Corpus` if the path names token files, and otherwise a stream."""
        from train_entry.data.token_files.pairs import Corpus, TokenFile, token_prefixes  # which imports numpy

        if prefixes := token_prefixes(path):
            return Corpus([TokenFile(prefix) for prefix in prefixes])
        return super().read(path, labelled)

    def describe(self, examples: Examples) -> dict[str, Any]:
        from train_entry.data.token_files.pairs import corpus_of, sequence_lengths

        if (corpus := corpus_of(examples)) is None:
            return {}
        lengths = sequence_lengths(corpus, examples)
        return {"tokens": int(lengths.sum()), "longest": int(lengths.max())}


def training_splits(spec: TaskSpec) -> Splits:
    """Returns the splits for a start of the run, which may find their counts in `data.cache`."""
    if isinstance(spec, StreamingSpec):
        spec.survey_cache = cache_of(spec.experiment)
    return spec.splits()


def mode_of(spec: TaskSpec) -> Mode:
    """Returns whether `validation.metric` is better at its min or its max."""
    validation, modes = spec.experiment.validation, spec.metrics()
    return validation.mode or modes.get(validation.metric) or modes.get(validation.metric.removeprefix("train_"), "min")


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

    def predictions(self, model: Any, batch: Any) -> list[dict[str, Any]]:
        return self.objective.predictions(self.forward(model, batch))


def encode_split(task: Task, examples: Examples, training: bool) -> Any:
    """Returns the examples as `Task.batch` draws from them. This is a collective."""
    return task.precompute(task.encode(examples, training=training), examples, training)


def examples_of(spec: TaskSpec, data: DataPath | None, split: str, labelled: bool) -> Examples:
    """Returns the examples at the path `data`, or else those of the experiment's split of that name."""
    data_config = spec.experiment.data
    split_paths = {"val": data_config.val, "test": data_config.test}
    if path := data or split_paths.get(split):
        examples = spec.read(path, labelled)
        if not len(examples):  # for which a stream checks every row, before any is used
            advice = " If its rows are all marked as having no label, use predict." if labelled else ""
            raise InputError(f"{path} has no examples.{advice}")
    elif not (examples := getattr(spec.splits(), split)):
        raise InputError(f"The experiment has no {split} data. Name a file with --data, or another --split.")
    if labelled:
        spec.check_can_be_scored(examples)
    if labelled and split == "test" and not path:
        rows = (getattr(example, "row", None) for example in examples)
        if unlabelled := next((row for row in rows if row and not row.is_labelled), None):
            raise unlabelled.error("this row has no label, so it cannot be scored. Use `podtrain predict`.")
    return examples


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
