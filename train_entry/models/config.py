"""The `model` section that transformer tasks share. This module imports no torch."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from train_entry.config.section import ImportPath, ModelPath, Section
from train_entry.errors import quoted, suggestion

MaxLength = Annotated[int, Field(ge=4)]
DEFAULT_MAX_LENGTH = 512
"""The most tokens in a sequence, for a model that states no limit."""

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
    def _holds_no_secret(self) -> Self:
        for secret in ("token", "use_auth_token"):
            if secret in self.tokenizer_params or secret in self.config:
                raise ValueError(f"{secret} is a secret. Set HF_TOKEN in the environment.")
        return self


class LabellingModel(TransformerModel):
    """A transformers model with a head that chooses labels."""

    criterion: ImportPath | None = None
    """A criterion of your own, in place of cross-entropy."""
    criterion_params: dict[str, Any] = Field(default_factory=dict)
