"""The keys and the names of the metrics of the tasks that generate text. This module imports no torch."""

from train_entry.config.experiment import Experiment
from train_entry.config.loop import Mode
from train_entry.models.config import TransformerModel
from train_entry.models.generation.keys import Generation

GENERATION_METRICS = ("exact_match", "bleu", "chrf", "rouge1", "rouge2", "rougeL")
LANGUAGE_METRICS: dict[str, Mode] = {"perplexity": "min", "token_accuracy": "max"}
LANGUAGE_METRICS |= dict.fromkeys(GENERATION_METRICS, "max")
_LOGGED_GENERATIONS = 3


class GenerativeModel(TransformerModel):
    """A transformers model that generates text."""

    generation: Generation | None = None
    """The keys of transformers' `GenerationConfig`. Without them, the search is greedy."""

    @property
    def generation_keys(self) -> Generation:
        return self.generation or Generation()


def logged_generations(experiment: Experiment) -> int:
    """Returns for how many examples a validation logs its generations."""
    if experiment.validation.examples is not None:
        return experiment.validation.examples
    return _LOGGED_GENERATIONS if experiment.train.shard == "none" else 0  # each token would gather the whole model
