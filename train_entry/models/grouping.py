"""Sequences of similar length, padded together, for the work that cannot run on them end to end."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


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

    def join(self, parts: list[Tensor], rows: Tensor | None = None) -> Tensor:
        """The reverse of `split`, for all tokens or those at `rows`."""
        places = self.packed if rows is None else self.packed[rows]
        return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, places.to(parts[0].device))


def group_by_length(lengths: np.ndarray, tolerated: int, device: torch.device) -> Groups:
    """Longest first. A new group opens when the last would hold more than `tolerated` places of padding."""
    order = np.argsort(-lengths, kind="stable")
    descending, cuts, waste = lengths[order].tolist(), [0], 0
    for index, length in enumerate(descending):
        waste += descending[cuts[-1]] - length
        if waste > tolerated:
            cuts.append(index)
            waste = 0
    starts, members = np.cumsum(lengths) - lengths, np.split(order, cuts[1:])
    padded, real = [], []
    for group in members:
        offsets, own = np.arange(lengths[group[0]]), lengths[group, None]
        padded.append((starts[group, None] + np.minimum(offsets, own - 1)).ravel())
        real.append(offsets < own)
    tokens, places = np.concatenate(padded), np.flatnonzero(np.concatenate([each.ravel() for each in real]))
    packed = np.empty_like(places)
    packed[tokens[places]] = places
    masks = [torch.from_numpy(each).to(device) for each in real]
    return Groups(members, masks, torch.from_numpy(tokens).to(device), torch.from_numpy(packed).to(device))
