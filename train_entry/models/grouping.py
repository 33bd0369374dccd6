"""Pads sequences of similar length together, for the operations that cannot run on packed sequences."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from train_entry.data.loads import group_starts
from train_entry.models.text.tokens import array_to_device


@dataclass(frozen=True)
class PaddedLayout:
    """The mapping between packed tokens and groups of sequences, each group padded to its longest sequence."""

    groups: list[np.ndarray]
    """The indices of each group's sequences."""
    masks: list[Tensor]
    """Each group's mask, (sequences, longest), which is false at the padding."""
    pad_index: Tensor
    """The packed token at each padded position, over all groups. Padding repeats a sequence's last token."""
    unpad_index: Tensor
    """The padded position of each packed token, (tokens,)."""

    def pad(self, packed: Tensor) -> list[Tensor]:
        """Turns (tokens, ...) into one tensor of (sequences, longest, ...) for each group."""
        parts = packed.index_select(0, self.pad_index).split([mask.numel() for mask in self.masks])
        return [part.unflatten(0, mask.shape) for part, mask in zip(parts, self.masks, strict=True)]

    def unpad(self, padded: list[Tensor]) -> Tensor:
        """Turns each group's (sequences, longest, ...) back into one tensor of (tokens, ...)."""
        flat = torch.cat([group.flatten(0, 1) for group in padded])
        return flat.index_select(0, self.unpad_index.to(flat.device))


def group_by_length(lengths: np.ndarray, max_padding: int, device: torch.device) -> PaddedLayout:
    """Groups the sequences, longest first, so that no group has more than `max_padding` padded positions."""
    order = np.argsort(-lengths, kind="stable")
    return make_layout(np.split(order, group_starts(lengths[order], max_padding)[1:]), lengths, device)


def make_layout(
    groups: list[np.ndarray], lengths: np.ndarray, device: torch.device, token_order: np.ndarray | None = None
) -> PaddedLayout:
    """Returns the layout for the given groups of sequences. A sequence may be empty, as long as one is not.

    If the tokens are not packed sequence by sequence, `token_order` is the permutation that sorts them so.
    """
    starts = np.cumsum(lengths) - lengths
    group_indices, masks = [], []
    for group in groups:
        offsets = np.arange(max(1, lengths[group].max()))
        group_lengths = lengths[group, None]
        group_indices.append((starts[group, None] + np.minimum(offsets, group_lengths - 1)).clip(0).ravel())
        masks.append(offsets < group_lengths)
    pad_index = np.concatenate(group_indices)
    if token_order is not None:
        pad_index = token_order[pad_index]
    return PaddedLayout(
        groups,
        [array_to_device(mask, device) for mask in masks],
        array_to_device(pad_index, device),
        array_to_device(invert_padding(pad_index, masks), device),
    )


def invert_padding(pad_index: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
    """Returns the padded position of each packed row, from the packed row at each padded position."""
    positions = np.flatnonzero(np.concatenate([mask.ravel() for mask in masks]))
    unpad_index = np.empty_like(positions)
    unpad_index[pad_index[positions]] = positions
    return unpad_index


def with_fillers(values: Tensor, count: int) -> Tensor:
    """Returns the values, (rows,), followed by so many copies of the first."""
    return torch.cat([values, values[:1].expand(count)]) if count else values
