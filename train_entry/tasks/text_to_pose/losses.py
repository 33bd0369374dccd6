"""The loss terms of the pose decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from train_entry.tasks.text_to_pose.transformer import length_mask


def pose_sums(
    frames: Tensor, stop_logits: Tensor, targets: Tensor, lengths: Tensor, rotation_dims: Sequence[int]
) -> dict[str, Tensor]:
    """Returns each term as a sum, over the frames that are not padding, of a mean over the frame's values.

    `frames` and `targets` are (batch, frames, dim), `stop_logits` is (batch, frames), and `lengths` is (batch,).
    """
    mask = length_mask(lengths, targets.shape[1])
    is_last = mask & ~length_mask(lengths - 1, targets.shape[1])
    frame_weights = (mask / lengths[:, None])[..., None]
    variance = (frame_weights * (frames - (frame_weights * frames).sum(1, keepdim=True)).square()).sum(1)
    return {
        "generation": (frames - targets)[mask].square().mean(1).sum(),
        "stop": functional.binary_cross_entropy_with_logits(stop_logits[mask], is_last[mask].float(), reduction="sum"),
        "continuity": frames.diff(dim=1)[mask[:, 1:]].abs().mean(1).sum(),
        # The root's slope is infinite at 0, which is just where frozen output lies.
        "variance": -(torch.sqrt(variance + 1e-8).mean(1) * lengths).sum(),
        "rotation": frames[mask][:, list(rotation_dims)].abs().mean(1).sum(),
    }
