"""The keys and metrics of the tasks that generate text. This module imports no torch."""

from typing import ClassVar

from train_entry.config.loop import Mode
from train_entry.config.section import Section
from train_entry.data.language.examples import Document
from train_entry.data.streams import Examples, Stream
from train_entry.errors import InputError
from train_entry.models.config import TransformerModel
from train_entry.models.generation.keys import Generation
from train_entry.tasks.base import Splits, StreamingSpec
from train_entry.tasks.transformer.keys import TRANSFORMER_DEFAULTS, check_transformer_keys

GENERATION_METRICS = ("exact_match", "bleu", "chrf", "rouge1", "rouge2", "rougeL")
_LOGGED_GENERATIONS = 3


class GenerativeModel(TransformerModel):
    """A transformers model that generates text."""

    generation: Generation | None = None
    """The keys of transformers' `GenerationConfig`. Without them, the search is greedy."""


class GenerativeSpec(StreamingSpec):
    """The spec of a task that is scored on its target tokens, and on the texts that it generates."""

    Model: ClassVar[type[Section]] = GenerativeModel
    defaults = TRANSFORMER_DEFAULTS

    @property
    def scores_generations(self) -> bool:
        """Whether validation generates for every example, which takes far longer than the loss does."""
        return self.model_keys.generation is not None or self._key_that_needs_references() is not None

    def metrics(self) -> dict[str, Mode]:
        modes: dict[str, Mode] = {"perplexity": "min", "token_accuracy": "max"}
        return modes | dict.fromkeys(GENERATION_METRICS, "max")

    def check(self) -> None:
        check_transformer_keys(self.experiment)
        super().check()

    def logged_predictions(self, examples: Examples) -> int:
        if self.experiment.validation.examples is None and _has_references(examples):
            return _LOGGED_GENERATIONS
        return super().logged_predictions(examples)

    def check_data(self, splits: Splits) -> None:
        """Refuses a metric of generations for a split that has no answers."""
        key = self._key_that_needs_references()
        on_train = key == "validation.metric" and self.experiment.validation.metric.startswith("train_")
        name, examples = ("training", splits.train) if on_train else ("validation", splits.val)
        if key and splits.val and not (isinstance(examples, Stream) and any(map(_has_reference, examples))):
            raise InputError(
                f"{key}: the {name} data is raw text, and has no answers to compare generations with. "
                "Remove the key, or use prompts with completions, or chats."
            )

    def _key_that_needs_references(self) -> str | None:
        validation = self.experiment.validation
        if validation.metric.removeprefix("train_") in GENERATION_METRICS:
            return "validation.metric"
        return None if validation.answer_pattern is None else "validation.answer_pattern"


def _has_references(examples: Examples) -> bool:
    """Tells whether the examples are prompts with answers, and neither raw text nor the sequences of token files."""
    return isinstance(examples, Stream) and _has_reference(examples[0])


def _has_reference(example: object) -> bool:
    return not isinstance(example, Document)
