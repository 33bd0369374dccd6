"""Sequences of similar length, padded together, for the work that cannot run on them end to end."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from train_entry.models.tokens import sent


@dataclass(frozen=True)
class Groups:
    members: list[np.ndarray]
    """Each group's sequences."""
    real: list[Tensor]
    """For each group, (sequences, longest): where the real tokens are."""
    padded: Tensor
    """For each place of each group, end to end, the token there. Padding repeats a sequence's last token."""
    packed: Tensor
    """For each token, its place among those."""

    def split(self, values: Tensor) -> list[Tensor]:
        """From a row for each token to (sequences, longest, ...) for each group."""
        parts = values.index_select(0, self.padded).split([real.numel() for real in self.real])
        return [part.unflatten(0, real.shape) for part, real in zip(parts, self.real, strict=True)]

    def join(self, parts: list[Tensor]) -> Tensor:
        """The reverse of `split`."""
        return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, self.packed.to(parts[0].device))


def group_by_length(lengths: np.ndarray, tolerated: int, device: torch.device) -> Groups:
    """Longest first. A new group opens when the last would hold more than `tolerated` places of padding."""
    order = np.argsort(-lengths, kind="stable")
    descending, cuts, waste = lengths[order].tolist(), [0], 0
    for index, length in enumerate(descending):
        waste += descending[cuts[-1]] - length
        if waste > tolerated:
            cuts.append(index)
            waste = 0
    return laid_out(np.split(order, cuts[1:]), lengths, device)


def laid_out(
    members: list[np.ndarray], lengths: np.ndarray, device: torch.device, order: np.ndarray | None = None
) -> Groups:
    """`order` lists the tokens sequence by sequence, if they do not lie so. Some, but not all, may be empty."""
    starts, padded, real = np.cumsum(lengths) - lengths, [], []
    for group in members:
        offsets, own = np.arange(max(1, lengths[group].max())), lengths[group, None]
        padded.append((starts[group, None] + np.minimum(offsets, own - 1)).clip(0).ravel())
        real.append(offsets < own)
    tokens, places = np.concatenate(padded), np.flatnonzero(np.concatenate([each.ravel() for each in real]))
    tokens = tokens if order is None else order[tokens]
    packed = np.empty_like(places)
    packed[tokens[places]] = places
    masks = [sent(each, device) for each in real]
    return Groups(members, masks, sent(tokens, device), sent(packed, device))
