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


class UntrainedRows:
    """The rows of a model's head that are nearly that of an untrained token, the mean row, or zero.

    Untrained tokens are known among the reserved ones: the tokenizer's added tokens, and the rows beyond its last.
    """

    def __init__(self, head: Tensor, tokenizer: Any) -> None:
        self._head = values_of(head).detach()
        sample = self._head[:: max(1, len(head) // _SAMPLED_ROWS)].float()
        self._mean = sample.mean(0)
        self._radius = _SAME_ROW * float((sample - self._mean).norm(dim=1).median())
        reserved = {*tokenizer.added_tokens_decoder, *range(len(tokenizer), len(head))}
        reserved_ids = torch.tensor(sorted(id_ for id_ in reserved if id_ < len(head)), dtype=torch.long)
        self._untrained = self._near(reserved_ids, reserved_ids)

    def exist(self) -> bool:
        """Tells whether the head has any. All rows are compared only with the mean and zero, so this is quick."""
        return bool(len(self._untrained) or self.among(range(len(self._head))))

    def among(self, ids: Collection[int]) -> list[int]:
        """Returns those of `ids` that have such a row."""
        found: list[int] = self._near(torch.tensor(sorted(ids), dtype=torch.long), self._untrained).tolist()
        return found

    def _near(self, candidates: Tensor, others: Tensor) -> Tensor:
        head, mean = self._head, self._mean
        # The mean is taken off, because `cdist` loses digits on long vectors.
        rows = torch.cat([head[others].float(), mean[None], torch.zeros_like(mean)[None]]) - mean
        found = []
        for part in candidates.split(_ROWS_AT_ONCE):
            is_near = torch.cdist(head[part].float() - mean, rows) < self._radius
            is_near[:, : len(others)] &= part[:, None] != others
            found.append(part[is_near.any(1)])
        return torch.cat(found)
