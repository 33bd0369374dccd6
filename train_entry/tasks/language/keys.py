"""The keys and the names of the metrics of the tasks that generate text. This module imports no torch."""

from train_entry.config.loop import Mode
from train_entry.models.config import TransformerModel
from train_entry.models.generation.keys import Generation

GENERATION_METRICS = ("exact_match", "bleu", "chrf", "rouge1", "rouge2", "rougeL")
LANGUAGE_METRICS: dict[str, Mode] = {"perplexity": "min", "token_accuracy": "max"}
LANGUAGE_METRICS |= dict.fromkeys(GENERATION_METRICS, "max")
LOGGED_GENERATIONS = 3
"""For how many examples a validation logs its generations, unless `validation.examples` is set."""


class GenerativeModel(TransformerModel):
    """A transformers model that generates text."""

    generation: Generation | None = None
    """The keys of transformers' `GenerationConfig`. Without them, the search is greedy."""

    @property
    def generation_keys(self) -> Generation:
        return self.generation or Generation()
