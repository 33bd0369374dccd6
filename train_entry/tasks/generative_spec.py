"""The keys and metrics of the tasks that generate text. This module imports no torch."""

from typing import Any, ClassVar

from pydantic import Field

from train_entry.config.loop import Mode
from train_entry.config.section import Section
from train_entry.models.config import TransformerModel
from train_entry.tasks.transformer_spec import TransformerSpec


class GenerativeModel(TransformerModel):
    """A transformers model that generates text."""

    generation: dict[str, Any] = Field(default_factory=dict)
    """The keys of transformers' `GenerationConfig`."""


class GenerativeSpec(TransformerSpec):
    """The spec of a task that is scored on its target tokens, and on the texts that it generates."""

    Model: ClassVar[type[Section]] = GenerativeModel

    def metrics(self) -> dict[str, Mode]:
        return {"perplexity": "min", "token_accuracy": "max"}
