"""The `model` section that transformer tasks share. This module imports no torch."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from train_entry.config.loop import Dtype
from train_entry.config.section import ImportPath, KeyProblem, ModelPath, Section, check_regex
from train_entry.config.sweep import CONSTANT_CONTROLS
from train_entry.errors import quoted, suggestion

MaxLength = Annotated[int, Field(ge=4)]
DEFAULT_MAX_LENGTH = 512
"""The most tokens in a sequence, for a model that states no limit."""
ALL_LINEAR = "all-linear"
DEFAULT_THRESHOLD = 0.5

_Name = Annotated[str, Field(min_length=1)]
_FLAGS = ("encoder", "embeddings", "bitfit")


class Freeze(Section):
    """The weights that do not train. `bitfit`, or `[embeddings, bitfit]`, is short for setting those to true."""

    encoder: bool = False
    embeddings: bool = False
    layers: list[NonNegativeInt] = Field(default_factory=list)
    """The layers to freeze, counted from 0, as a list or as "1,2,3" in a string."""
    bitfit: bool = False
    """Whether to freeze all of the encoder but its biases."""

    @field_validator("layers", mode="before", json_schema_input_type=list[int] | int | str)
    @classmethod
    def _layers_as_list(cls, value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(r"\s*\d{1,4}(\s*,\s*\d{1,4})*\s*", value):
            return [int(index) for index in value.split(",")]
        return [value] if type(value) is int else value


class Lora(Section):
    """Low-rank adapters, which train while the pretrained weights stay frozen."""

    rank: PositiveInt = 8
    alpha: PositiveFloat | None = None
    """The update is scaled by alpha / rank. The default is twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    targets: _Name | Annotated[list[_Name], Field(min_length=1)] = ALL_LINEAR
    """The linear layers and experts to adapt: `all-linear`, a list of names, or one name or regular expression."""
    use_dora: bool = False
    """Whether each output also has a magnitude that trains, as in DoRA."""
    use_rslora: bool = False
    """Whether the update is scaled by alpha / sqrt(rank), as in rank-stabilized LoRA."""

    @property
    def effective_alpha(self) -> float:
        alpha = self.alpha or 2 * self.rank
        return int(alpha) if alpha == int(alpha) else alpha  # servers of adapters read it as an integer

    @model_validator(mode="after")
    def _targets_compile(self) -> Self:
        if isinstance(self.targets, str):
            check_regex("targets", self.targets)
        return self


class TransformerModel(Section):
    """A transformers model and its tokenizer."""

    pretrained: ModelPath | None = None
    """A hub name, a folder or a URL."""
    revision: str | None = None
    model_class: str | None = Field(None, alias="class")
    tokenizer_class: str | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    """Overrides for the pretrained model's config; alone, with model_type, a model from scratch."""
    tokenizer: ModelPath | None = None
    tokenizer_params: dict[str, Any] = Field(default_factory=dict)
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    freeze: Freeze = Field(default_factory=Freeze)
    lora: Lora | None = None
    dtype: Literal[Dtype, "nf4"] | None = None
    """The type of the weights that LoRA leaves frozen: by default bf16 in a bf16 run, or else fp32. nf4 is QLoRA."""
    added_tokens: list[_Name] | None = None
    """Tokens to add to the tokenizer and to the model."""

    @field_validator("freeze", mode="before", json_schema_input_type=Freeze | list[str] | str)
    @classmethod
    def _names_as_flags(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            return value
        if unknown := [name for name in names if name not in _FLAGS]:
            raise ValueError(f"cannot freeze {quoted(unknown[0])}. {suggestion(unknown[0], _FLAGS)}")
        return dict.fromkeys(names, True)

    @model_validator(mode="after")
    def _fits_lora(self) -> Self:
        if self.lora and self.freeze != Freeze():
            raise KeyProblem("freeze", "LoRA freezes all pretrained weights. Remove it, and narrow model.lora.targets.")
        if self.dtype == "nf4" and not self.lora:
            raise KeyProblem("dtype", "weights in 4 bits cannot train. For QLoRA, add model.lora, as `lora: {}`.")
        if self.dtype == "bf16" and not self.lora:
            raise KeyProblem(
                "dtype",
                "it is the type of the weights that LoRA leaves frozen. Add model.lora, or use train.precision: bf16.",
            )
        return self

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        for secret in ("token", "use_auth_token"):
            if secret in self.tokenizer_params or secret in self.config:
                raise ValueError(f"{secret} is a secret. Set HF_TOKEN in the environment.")
        return self


class Controls(Section):
    """The key that turns a run into a control for another."""

    control: Literal["majority", "mean", "shuffled_labels", "random_encoder"] | None = None
    """A constant guess, training on shuffled labels, or an encoder with random weights."""

    @property
    def is_constant(self) -> bool:
        return self.control in CONSTANT_CONTROLS

    def check_control_fits(self, has_labels: bool) -> None:
        fitting = "majority" if has_labels else "mean"
        if self.is_constant and self.control != fitting:
            raise KeyProblem(
                "model.control", f"this run predicts {'labels' if has_labels else 'numbers'}. Use {fitting}."
            )
        if self.control == "random_encoder" and getattr(self, "lora", None):
            raise KeyProblem("model.control", "an adapter is stored without its base, which must not be random.")


class LabelLoss(Controls):
    """The keys of a head that chooses labels."""

    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    """How much each label counts in the training loss: `balanced`, or a map in which the default is 1."""
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    """With `data.multi_label`, the probability from which a label is chosen. The default is 0.5."""

    @field_validator("class_weights", mode="before")
    @classmethod
    def _labels_as_text(cls, value: Any) -> Any:
        if isinstance(value, list):
            raise ValueError("give `balanced`, or a map from labels to weights, as {spam: 5}.")
        return {str(label): weight for label, weight in value.items()} if isinstance(value, dict) else value

    def check_loss_fits(self, has_labels: bool, is_multi_label: bool) -> None:
        self.check_control_fits(has_labels)
        if self.threshold and not is_multi_label:
            raise KeyProblem("model.threshold", "it chooses among several labels a row. Set data.multi_label: true.")
        if self.class_weights and not has_labels:
            raise KeyProblem("model.class_weights", "this run predicts numbers. Remove the key.")
        if self.class_weights and ":" in (getattr(self, "criterion", None) or ""):
            raise KeyProblem("model.class_weights", "a criterion of your own takes them in model.criterion_params.")


class LabellingModel(LabelLoss, TransformerModel):
    """A transformers model with a head that chooses labels."""

    criterion: ImportPath | None = None
    """A criterion of your own, in place of cross-entropy."""
    criterion_params: dict[str, Any] = Field(default_factory=dict)
