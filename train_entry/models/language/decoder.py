"""Scores a decoder's predictions of the next token."""

from typing import Any

import numpy as np
import torch

from train_entry.models.language.scores import TargetScores, scores_of_logits
from train_entry.models.tokens import Tokens


def next_token_scores(model: Any, tokens: Tokens, is_target: np.ndarray) -> TargetScores:
    """Scores the tokens where `is_target`, (tokens,), is true, which it never is for a sequence's first token."""
    sequences = tokens.ids.split(tokens.lengths.tolist())
    logits = torch.cat([model(input_ids=ids[None], use_cache=False).logits[0] for ids in sequences])
    targets = np.flatnonzero(is_target)
    return scores_of_logits(logits[targets - 1], tokens.ids[targets])
