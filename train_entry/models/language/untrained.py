"""Finds the tokens that a pretrained model never learnt to write.

Pretraining gives all the tokens that never occur the same gradient, so their rows in the head end up nearly equal. The
model cannot tell them apart, and no adapter below the head can teach it to.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from train_entry.distributed.deferred import values_of

# As a share of a usual row's distance from the mean. In SmolLM2, Pythia, T5 and Flan-T5, a reserved token lies within
# 0.04 of another if it is untrained, and otherwise at least 0.17 from all.
_SAME_ROW = 0.1
_SAMPLED_ROWS = 4096
_ROWS_AT_ONCE = 1024


def untrained_among(ids: Collection[int], model: Any, tokenizer: Any) -> list[int]:
    """Returns those of `ids` whose row in the head is nearly that of an untrained token, the mean row, or zero.

    Untrained tokens are known among the reserved ones: the tokenizer's added tokens, and the rows beyond its last.
    """
    if (projection := model.get_output_embeddings()) is None:
        return []
    head = values_of(projection.weight).detach()
    sample = head[:: max(1, len(head) // _SAMPLED_ROWS)].float()
    mean = sample.mean(0)
    radius = _SAME_ROW * float((sample - mean).norm(dim=1).median())
    reserved = {*tokenizer.added_tokens_decoder, *range(len(tokenizer), len(head))}
    reserved_ids = torch.tensor(sorted(id_ for id_ in reserved if id_ < len(head)), dtype=torch.long)

    def near(candidates: Tensor, others: Tensor) -> Tensor:
        # The mean is taken off, because `cdist` loses digits on long vectors.
        rows = torch.cat([head[others].float(), mean[None], torch.zeros_like(mean)[None]]) - mean
        found = []
        for part in candidates.split(_ROWS_AT_ONCE):
            is_near = torch.cdist(head[part].float() - mean, rows) < radius
            is_near[:, : len(others)] &= part[:, None] != others
            found.append(part[is_near.any(1)])
        return torch.cat(found)

    untrained = near(reserved_ids, reserved_ids)
    found: list[int] = near(torch.tensor(sorted(ids), dtype=torch.long), untrained).tolist()
    return found
