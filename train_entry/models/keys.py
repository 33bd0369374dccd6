"""The `model` keys that transformer tasks share. Imports no torch."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from train_entry.config.section import KeyProblem, ModelPath, Section

MaxLength = Annotated[int, Field(ge=4)]


class TransformerModel(Section):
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

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.pretrained is None and "model_type" not in self.config:
            raise KeyProblem("pretrained", "name a model, or give model.config.model_type to train one from scratch.")
        if self.pretrained is None and self.tokenizer is None:
            raise KeyProblem("tokenizer", "a model from scratch needs a tokenizer. Name one.")
        if secret := next(
            (key for key in ("token", "use_auth_token") if key in self.tokenizer_params | self.config), None
        ):
            raise ValueError(f"{secret} is a secret. Set HF_TOKEN in the environment.")
        return self
