"""What causal LM and seq2seq share: a loss over target tokens, generation, and its metrics."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from train_entry.models.language.scores import TargetScores
from train_entry.models.tokens import Tokens
from train_entry.tasks.base import Statistics
from train_entry.tasks.generative_spec import GenerativeSpec
from train_entry.tasks.transformer_task import TransformerTask


@dataclass(frozen=True)
class Prompts:
    """What the model generates from, for each example of a batch."""

    tokens: Tokens
    rows: np.ndarray
    """Each example's number in its split, (examples,), which seeds its samples."""
    references: list[str | None]
    """The text that each should give, as the data has it. An example with None is left out of the metrics."""


@dataclass(frozen=True)
class Batch:
    """A batch of a generative task. A task adds the tensors that its `forward` takes."""

    target_count: int
    prompts: Prompts | None
    """None in training."""


class GenerativeTask(GenerativeSpec, TransformerTask):
    """A transformer task whose `forward` gives `TargetScores`, and whose batches outside training have prompts."""

    def stop_ids(self) -> list[int]:
        """Returns the tokens with which this task's targets end. Generation stops on them, also after the export."""
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.target_count}

    def losses(self, output: TargetScores, batch: Batch) -> dict[str, Tensor]:
        return {"loss": output.loss}

    def statistics(self, model: Any, output: TargetScores, batch: Batch) -> Statistics:
        return {"targets": batch.target_count, "correct": int(output.correct)}

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        accuracy = statistics["correct"] / max(1, statistics["targets"])
        # A higher loss would overflow a float.
        return {"perplexity": math.exp(min(losses["loss"], 700)), "token_accuracy": accuracy}
