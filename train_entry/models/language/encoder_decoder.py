"""Scores an encoder-decoder's predictions of the target."""

from typing import Any

import torch

from train_entry.models.language.scores import TargetScores, scores_of_logits
from train_entry.models.tokens import Tokens


def target_scores(model: Any, sources: Tokens, targets: Tokens, label_smoothing: float = 0.0) -> TargetScores:
    """Scores every token of `targets`, which are the `labels` that the stock model takes."""
    pairs = zip(sources.ids.split(sources.lengths.tolist()), targets.ids.split(targets.lengths.tolist()), strict=True)
    logits = [model(input_ids=source[None], labels=target[None], use_cache=False).logits[0] for source, target in pairs]
    return scores_of_logits(torch.cat(logits), targets.ids, label_smoothing)
