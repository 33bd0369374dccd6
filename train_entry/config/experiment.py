"""The whole experiment, as a typed value."""

import re
import unicodedata
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, SerializeAsAny, field_validator, model_validator

from train_entry.config.cluster import Cluster
from train_entry.config.document import dump_yaml
from train_entry.config.loop import Checkpoint, DataSection, Distill, Logging, Storage, Train, Validation
from train_entry.config.mixture import NO_SOURCE
from train_entry.config.optimization import FUSED_OPTIMIZERS, OPTIMIZERS, Optimizer, Plateau, Schedule
from train_entry.config.section import InputPath, KeyProblem, NamedPath, PathKey, Section, paths_in
from train_entry.config.sweep import Sweep
from train_entry.storage import Location


class Unchecked(Section):
    """The `model` section of a user's task that was not imported. It takes any keys."""

    model_config = ConfigDict(extra="allow")


class UncheckedData(DataSection):
    """The `data` section of a user's task that was not imported. It takes any keys."""

    model_config = ConfigDict(extra="allow")

    sources: Any = None

    @property
    def has_validation(self) -> bool:
        return True


class Experiment(Section):
    """An experiment file, checked, with its defaults filled in and its paths made absolute."""

    name: str
    task: str
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    output: PathKey
    model: SerializeAsAny[Section]
    data: SerializeAsAny[DataSection]
    storage: Storage = Field(default_factory=Storage)
    train: Train = Field(default_factory=Train)
    optimizer: SerializeAsAny[Optimizer]
    schedule: SerializeAsAny[Schedule]
    validation: Validation = Field(default_factory=Validation)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    logging: Logging = Field(default_factory=Logging)
    distill: Distill | None = None
    sweep: Sweep | None = None
    cluster: Cluster | None = None
    _has_default_lora_lr: bool = False

    @field_validator("name")
    @classmethod
    def _is_a_folder_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        if not re.fullmatch(r"\w[\w .+=-]{0,199}", name):
            raise ValueError("use up to 200 letters, digits, spaces and . _ + = -, starting with a letter or digit.")
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.data.has_validation:
            needs_validation = {
                "sweep": self.sweep,
                "validation.patience": self.validation.patience,
                "validation.on_train": self.validation.on_train,
                "schedule.type": isinstance(self.schedule, Plateau),
            }
            key = next((key for key, is_set in needs_validation.items() if is_set), None)
            if key:
                raise KeyProblem(key, "needs validation data. Set data.val, data.split_column or data.val_fraction.")
        if self.schedule.type != "noam" and self.schedule.min_lr > self.optimizer.lr:
            raise KeyProblem("schedule.min_lr", f"is above optimizer.lr ({self.optimizer.lr:g}). Lower it.")
        if self.train.shard != "none":
            self._check_optimizer_can_shard()
        return self

    def _check_optimizer_can_shard(self) -> None:
        name = self.optimizer.type
        if not self.optimizer.can_shard:
            needs = "needs their shapes" if name in OPTIMIZERS else "may need their shapes or norms"
            raise KeyProblem(
                "train.shard",
                f"an optimizer then sees flat pieces of the weights, and {name} {needs}. "
                "Choose another, such as adamw, or remove the key.",
            )
        if self.train.exact and self.train.thread_count != 1 and name not in FUSED_OPTIMIZERS:
            raise KeyProblem(
                "train.shard",
                f"on several threads, the bits of {name} depend on where the weights are cut. With train.exact, "
                f"remove train.threads, or choose one of {', '.join(FUSED_OPTIMIZERS)}.",
            )

    @property
    def has_own_task(self) -> bool:
        """Whether the task is a user's class, named as module:Class, and not a built-in one."""
        return ":" in self.task

    @property
    def metric_and_source(self) -> tuple[str, str]:
        """`validation.metric` without the name of a source, and that name, or else `NO_SOURCE`."""
        metric, _, source = self.validation.metric.rpartition("/")
        return (metric, source) if source in self.data.named_sources else (self.validation.metric, NO_SOURCE)

    @property
    def cluster_config(self) -> Cluster:
        """The `cluster` section, or its defaults."""
        return self.cluster or Cluster()

    @property
    def has_default_lora_lr(self) -> bool:
        """Whether `optimizer.lr` is LoRA's default, in place of which a stored run takes the one that it began with."""
        return self._has_default_lora_lr

    def with_lora_lr(self, lr: float, is_default: bool = False) -> Self:
        """Returns the experiment with this `optimizer.lr`. `to_dict` leaves a default out, so that it stays one."""
        changed = self.model_copy(update={"optimizer": self.optimizer.model_copy(update={"lr": lr})})
        changed._has_default_lora_lr = is_default
        return changed

    def inputs(self) -> list[NamedPath]:
        """Returns the paths of the data and models that training reads, each with its key."""
        return [named for named in paths_in(self) if isinstance(named.path, InputPath)]

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values that load as this experiment from any working directory."""
        # An unimported task may have defaults of its own, which the general ones must not hide.
        values = self.model_dump(mode="json", exclude_none=True, exclude_unset=isinstance(self.model, Unchecked))
        if self.has_default_lora_lr:
            del values["optimizer"]["lr"]
        if self.train.init_from and isinstance(lora := getattr(self.model, "lora", None), Section):
            # The keys that are left open are those of the adapter that trains on.
            values["model"]["lora"] = lora.model_dump(mode="json", exclude_none=True, exclude_unset=True)
        # A null that the user wrote is kept, since without it the task's default would come back.
        for name in ("model", "data", "train", "optimizer", "schedule", "validation", "checkpoint", "logging"):
            section = getattr(self, name)
            nulls = [key for key, value in section if value is None and key in section.model_fields_set]
            if nulls and name in values:
                aliases = {key: field.alias for key, field in type(section).model_fields.items()}
                values[name] |= dict.fromkeys(aliases.get(key) or key for key in nulls)
        return values

    def to_yaml(self) -> str:
        return dump_yaml(self.to_dict())


def cache_of(experiment: Experiment) -> Location:
    """Returns the experiment's cache folder: `data.cache`, or else `cache/` in its output."""
    return experiment.data.cache or experiment.output / "cache"
