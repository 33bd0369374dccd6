"""The sections that tasks share: `data`, `storage`, `train`, `validation`, `distill`, `checkpoint` and `logging`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from train_entry.config.mixture import NO_SOURCE, VALIDATION_KEYS, DataSource, keys_not_inherited
from train_entry.config.section import (
    IMPORT_PATH,
    DataPath,
    KeyProblem,
    ModelPath,
    PathKey,
    Section,
    check_no_credentials,
    check_regex,
)
from train_entry.errors import quoted

Mode = Literal["min", "max"]
Precision = Literal["fp32", "bf16", "fp16"]
Dtype = Literal["fp32", "bf16"]
Fraction = Annotated[float, Field(ge=0, le=1)]

_SCORER_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_@-]{0,63}")

_DEVICE = re.compile(r"cpu|cuda(:\d+)?")


class DataSection(Section):
    """The keys that every task's `data` section has."""

    source_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of a user's section that only `stream` reads, so that each of `sources` may have its own value."""
    shape_keys: ClassVar[tuple[str, ...]] = ()
    """The keys whose number of columns decides the model's inputs or outputs, and so is the same in all sources."""

    train: DataPath | None = None
    val: DataPath | None = None
    test: DataPath | None = None
    split_column: str | None = None
    """A column of `train` that says train, val (or dev, valid, validation) or test."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The fraction of `train` that is held out for validation."""
    split_seed: NonNegativeInt = 42
    encoding: str | None = None
    """The text encoding, where it cannot be told from the file."""
    workers: Annotated[int, Field(ge=0, le=64)] = 0
    """The threads per process that prepare batches ahead of the loop."""
    cache: PathKey | None = None
    """A folder or URL for tokens, embeddings and teacher logits, which runs may share."""
    sources: dict[str, DataSource] | None = None
    """In place of `train`: several data sets by name, each with a `weight` and keys of its own."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            b"a".decode(name or "utf-8", "replace")
        except LookupError:
            raise ValueError("unknown encoding. Use a name such as utf-8, utf-16, cp1252 or cp1251.") from None
        return name

    @model_validator(mode="after")
    def _one_source_of_validation_data(self) -> Self:
        self.at_most_one(*VALIDATION_KEYS)
        return self

    @property
    def has_validation(self) -> bool:
        """Whether there may be validation data. A task that reads no `train` file can make its own."""
        if self.named_sources:
            return bool(self.sources_with("val"))
        return self.train is None or any(getattr(self, key) is not None for key in VALIDATION_KEYS)

    @property
    def named_sources(self) -> dict[str, DataSource]:
        """The sources of a mixture. There are none if a user's section gives the key `sources` another meaning."""
        sources = self.sources if isinstance(self.sources, dict) else {}
        return {name: source for name, source in sources.items() if isinstance(source, DataSource)}

    def of_source(self, name: str) -> Self:
        """Returns the section that reads one source of a mixture, or with `NO_SOURCE` the files that belong to none."""
        if name == NO_SOURCE:
            return self.model_copy(update={"sources": None}) if self.named_sources else self
        own = self.named_sources[name].own_keys
        return self.model_copy(update=dict.fromkeys(keys_not_inherited(own)) | own)

    def sources_with(self, split: str) -> list[str]:
        """Returns the sources that may have examples of a split, after `NO_SOURCE` if the section names its file."""
        if split == "train":
            return [name for name, source in self.named_sources.items() if source.weight != 0]
        keys = VALIDATION_KEYS if split == "val" else ("test", "split_column")
        named = [name for name in self.named_sources if any(getattr(self.of_source(name), key) for key in keys)]
        return [NO_SOURCE, *named] if getattr(self, split) else named

    def split_column_for(self, path: object, labelled: bool) -> str | None:
        """Returns the split column to read from `path`, or None if its rows are not to be split.

        Only `data.train` is split, and only when it is read with its labels. `path` must be the very object in `train`:
        an equal path that comes from `data.test` or `--data` is read whole, and need not have the column.
        """
        return self.split_column if labelled and path is self.train else None


class FileData(DataSection):
    """The `data` section of a task that needs a `train` file."""

    train: DataPath
    lenient: bool | None = None
    """Whether data that looks like a mistake is read as it stands, with a warning. By default it is refused."""


class Storage(Section):
    """How to reach the store that holds the data and the output."""

    endpoint_url: str | None = None
    """The address of an S3-compatible store."""

    @field_validator("endpoint_url")
    @classmethod
    def _is_a_plain_url(cls, url: str | None) -> str | None:
        if url is not None:
            check_no_credentials(url)
            if not re.fullmatch(r"https?://\S+", url):
                raise ValueError("expected a URL such as https://s3.example.org.")
        return url


class Train(Section):
    """How long training lasts, and how each step is made."""

    epochs: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    """The examples in a step, over all processes."""
    max_tokens: PositiveInt | None = None
    """The most tokens in a step, over all processes."""
    micro_batches: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """How many micro-batches each batch is cut into. Runs with one value agree at any process count."""
    exact: bool = False
    """Whether runs with one value of `micro_batches` and `threads` have the same bits at any process count."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The CPU threads of each process. The default is 1 with `exact`, and otherwise its share of the cores."""
    shard: Literal["none", "node", "all"] = "none"
    """Whether each process holds the whole model, or those of a node share one copy, or all do."""
    shuffle: bool = True
    precision: Literal["auto", Precision] = "auto"
    """What the model computes in. With auto, the first start takes bf16 on GPUs that have it, and otherwise fp32."""
    clip_norm: PositiveFloat | None = None
    clip_value: PositiveFloat | None = None
    device: str | dict[str, str] = "auto"
    """One of auto, cpu, cuda or cuda:N; or, for one process, a map from a regex of module names to a device."""
    gradient_checkpointing: bool | Literal["all"] | NonNegativeInt = False
    """The layers that are computed again in the backward pass: all, a number, or with true as many as memory needs."""
    compile: bool = False
    """Whether to train through torch.compile, which needs a C++ compiler."""
    init_from: ModelPath | None = None
    """An earlier run, whose weights, vocabulary and labels this one starts from."""

    def model_post_init(self, context: Any) -> None:
        # Not through setattr, which would count these as keys that the user gave.
        for key, other, default in (("epochs", "max_steps", 3), ("batch_size", "max_tokens", 32)):
            if getattr(self, key) is None and getattr(self, other) is None:
                vars(self)[key] = default

    @property
    def thread_count(self) -> int | None:
        """The threads of each process, or None if they follow the machine's cores."""
        return self.threads or (1 if self.exact else None)

    def recomputed_layers(self, layers: int) -> int:
        """Returns the most layers that are recomputed in a stack of so many."""
        asked = self.gradient_checkpointing
        return layers if asked is True or asked == "all" else min(int(asked), layers)

    @field_validator("gradient_checkpointing", mode="before")
    @classmethod
    def _names_layers(cls, asked: Any) -> Any:
        if asked != "all" and not (isinstance(asked, int) and asked >= 0):
            raise ValueError("expected true, false, all, or a number of layers.")
        return asked

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.exact and self.compile:
            raise KeyProblem(
                "compile",
                "cannot go with train.exact, since the compiler chooses its kernels by the shapes that each process "
                "has seen. Remove one of the two.",
            )
        if self.shard != "none" and isinstance(self.device, dict):
            raise KeyProblem("shard", "cannot go with a map in train.device, which is for one process. Remove the map.")
        self.at_most_one("epochs", "max_steps")
        self.at_most_one("batch_size", "max_tokens")
        self.at_most_one("clip_norm", "clip_value")
        devices = self.device if isinstance(self.device, dict) else {"": self.device}
        if self.device != "auto" and not (devices and all(map(_DEVICE.fullmatch, devices.values()))):
            raise KeyProblem("device", "expected auto, cpu, cuda or cuda:N, or a map from regexes to the last three.")
        for pattern in devices:
            check_regex("device", pattern)
        return self


class Validation(Section):
    """When the model is validated, and which score makes it the best."""

    every_steps: PositiveInt | None = None
    """The steps between validations; by default, an epoch. There is always one at the end."""
    batch_size: PositiveInt | None = None
    metric: str = "loss"
    """The metric that chooses the best model, and drives patience and the plateau schedule."""
    mode: Mode | None = None
    """Whether lower or higher is better. Built-in metrics do not need it."""
    patience: PositiveInt | None = None
    """The run ends after this many validations in a row with no new best."""
    on_train: bool = False
    """Whether to score the training set too, as train_<metric>."""
    examples: NonNegativeInt | None = None
    """How many predictions to log at each validation."""
    answer_pattern: Annotated[str, Field(min_length=1)] | None = None
    """A regex that finds the answer in a generated text and in its reference, for `exact_match`."""
    scorers: dict[str, str] | None = None
    """Metrics of your own: for each name, a module:function with the signature of a TRL reward function."""
    scorers_folder: PathKey | None = None
    """Where their modules are looked for, after `cluster.code`. The default is the experiment file's folder."""

    @property
    def choosing_scorer(self) -> str | None:
        """The scorer whose metric chooses the best model, if one does."""
        name = self.metric.removeprefix("train_").partition("/")[0]
        return name if name in (self.scorers or ()) else None

    @model_validator(mode="after")
    def _has_valid_scorers(self) -> Self:
        for name, path in (self.scorers or {}).items():
            if not _SCORER_NAME.fullmatch(name) or name.startswith("train_"):
                raise KeyProblem(
                    "scorers",
                    f"{quoted(name)} cannot name a metric. Use up to 64 ASCII letters, digits and _ - @, "
                    "starting with a letter, and not with train_.",
                )
            if not IMPORT_PATH.fullmatch(path):
                raise KeyProblem(f"scorers.{name}", f"expected module:function, found {quoted(path)}.")
        return self

    @model_validator(mode="after")
    def _has_a_valid_regex(self) -> Self:
        check_regex("answer_pattern", self.answer_pattern or "")
        return self


class Distill(Section):
    """The teacher that the model learns from, and the loss between the two."""

    teacher: ModelPath
    """The teacher's run, or a fine-tuned model."""
    loss: Literal["kd_ce", "kd_mse"] = "kd_ce"
    temperature_schedule: Literal["constant", "flsw", "cwsm"] = "flsw"
    temperature: PositiveFloat = 8
    beta: NonNegativeFloat = 1
    gamma: PositiveFloat = 1
    hard_weight: Literal["anneal"] | Fraction = "anneal"
    """The weight of the true labels. With anneal, it is the fraction of the steps that are done."""
    inherit: bool = True
    """Whether unset keys are taken from the teacher's run. A resolved file has them, and says false."""


class Checkpoint(Section):
    """How often a checkpoint is stored, and how many are kept."""

    every_steps: PositiveInt | None = None
    every_seconds: PositiveFloat = 600
    keep: PositiveInt = 3
    model_dtype: Literal["auto", Dtype] = "auto"
    """The type of a transformer's matrices in the stored best model. With auto, a large one of a bf16 run has bf16."""


class Wandb(Section):
    """The Weights & Biases run that gets the metrics."""

    project: str = "podtrain"
    name: str | None = None
    """The run's name in W&B. The default is the experiment's."""
    entity: str | None = None
    group: str | None = None
    """The group that the run belongs to. The trials of a sweep default to the sweep's name."""
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] | None = None


class Logging(Section):
    """Where metrics go, besides the run folder."""

    every_steps: PositiveInt = 50
    """The steps between lines on the console. Every step is stored."""
    tensorboard: bool = False
    """Whether to write TensorBoard event files to the run folder."""
    wandb: Wandb | None = None
    prometheus_port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    """The port for Prometheus metrics. Pods default to 9464, and a local run to none."""
