"""The specs: the half of a task that has its keys and its data. They import no torch, so the launcher can use them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, cast

from train_entry.config.experiment import Experiment
from train_entry.config.loop import DataSection, FileData, Mode
from train_entry.config.mixture import NO_SOURCE
from train_entry.config.section import DataPath, KeyProblem, Section
from train_entry.data.mixing.streams import by_source
from train_entry.data.streams import Examples, Source, Stream
from train_entry.errors import quoted, suggestion
from train_entry.importing import source_digest
from train_entry.models.config import TransformerModel
from train_entry.scorers.finding import check_scorer_names
from train_entry.storage import Location
from train_entry.tasks.row_examples import RowExample
from train_entry.tasks.streaming import open_stream


@dataclass(frozen=True)
class Splits:
    """The examples for training, validation and testing."""

    train: Examples
    val: Examples | None = None
    test: Examples | None = None


class TaskSpec:
    """The half of a task that needs no torch: its keys, its metrics and its data files."""

    Model: ClassVar[type[Section]] = Section
    Data: ClassVar[type[DataSection]] = DataSection
    defaults: ClassVar[Mapping[str, Any]] = {}
    """The task's default values for keys of any section, which the experiment's own values override."""
    can_distill: ClassVar[bool] = False
    takes_scorers: ClassVar[bool] = False
    """Whether its predictions can go to `validation.scorers`. The task then defines `scorer_rows`."""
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

    def of_source(self, name: str) -> Self:
        """Returns a copy of the spec whose `data_keys` are those of one of `data.sources`."""
        return copy.copy(self).bound_to(self.experiment.model_copy(update={"data": self.data_keys.of_source(name)}))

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
        if validation.scorers and not self.takes_scorers:
            advice = (
                "Define metrics(), statistics() and scores() in it"
                if self.experiment.has_own_task
                else "Remove the key"
            )
            raise KeyProblem("validation.scorers", f"this task gives no answer for each row to score. {advice}.")
        check_scorer_names(validation, known)
        self._check_choosing_metric([*known, *(validation.scorers or ())])

    def _check_choosing_metric(self, metrics: list[str]) -> None:
        """Refuses a `validation.metric` that is none of `metrics`, of the whole data or of a source."""
        validation, data = self.experiment.validation, self.experiment.data
        validated = [name for name in data.sources_with("val") if name != NO_SOURCE]
        metric, source = self.experiment.metric_and_source
        if source not in (NO_SOURCE, *validated) and not metric.startswith("train_"):
            advice = "Give it `val`, `val_fraction` or `split_column`."
            raise KeyProblem("validation.metric", f"the source {source} has no validation data. {advice}")

        def with_sources(sources: list[str]) -> list[str]:
            return [*metrics, *(f"{name}/{each}" for name in metrics for each in sources)]

        known = with_sources(validated)
        if validation.on_train:
            known += [f"train_{name}" for name in with_sources(data.sources_with("train"))]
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

    def relabelled(self, example: Any, names: Mapping[str, str]) -> Any:
        """Returns an example whose `gold` labels are replaced by their `names`."""
        return replace(example, labels=[label and names[label] for label in example.labels])

    def read(self, path: Any, labelled: bool = True) -> Examples:
        return open_stream(self, path, labelled)

    def splits(self) -> Splits:
        if not self.data_keys.named_sources:
            return super().splits()
        from train_entry.tasks.mixing import mixed_splits  # which imports numpy

        return Splits(*mixed_splits(self))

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
        if model.dtype == "nf4" and train.shard != "none":
            raise KeyProblem(
                "train.shard",
                "a base in nf4 cannot be sharded. Remove this key, or shard a base in 16 bits without model.dtype.",
            )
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


def reader_of(stream: Stream) -> StreamingSpec:
    """Returns the spec that reads a stream, which for a source of a mixture has that source's keys."""
    return cast(StreamingSpec, stream.source.measures)


def check_sources(spec: TaskSpec) -> None:
    """Raises `KeyProblem` for a task that cannot mix sources, or for a source's keys that do not fit the task."""
    if not isinstance(spec, StreamingSpec):
        raise KeyProblem("data.sources", "this task does not stream its data. Make it a subclass of StreamingTask.")
    for name in spec.data_keys.named_sources:
        try:
            spec.of_source(name).check()
        except KeyProblem as problem:
            if problem.key.startswith("data."):  # the other keys are checked with the whole mixture
                raise KeyProblem(f"data.sources.{name}{problem.key.removeprefix('data')}", str(problem)) from None


def choosing_examples(spec: TaskSpec, splits: Splits) -> tuple[str, Examples | None]:
    """Returns what a message calls the data on which `validation.metric` is measured, and its examples."""
    metric, source = spec.experiment.metric_and_source
    name, examples = ("training", splits.train) if metric.startswith("train_") else ("validation", splits.val)
    if source == NO_SOURCE or examples is None:
        return name, examples
    return f"{source} {name}", by_source(examples)[source]


def mode_of(spec: TaskSpec) -> Mode:
    """Returns whether `validation.metric` is better at its min or its max."""
    validation, metric = spec.experiment.validation, spec.experiment.metric_and_source[0]
    modes: dict[str, Mode] = spec.metrics() | dict.fromkeys(validation.scorers or (), "max")
    return validation.mode or modes.get(metric) or modes.get(metric.removeprefix("train_"), "min")
