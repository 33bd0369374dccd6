"""The pose terms. Each is a sum over real frames of a mean over their values."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from train_entry.tasks.text_to_pose.transformer import real_places


def pose_sums(
    frames: Tensor, stops: Tensor, targets: Tensor, lengths: Tensor, rotation_dims: Sequence[int]
) -> dict[str, Tensor]:
    real = real_places(lengths, targets.shape[1])
    is_last = real & ~real_places(lengths - 1, targets.shape[1])
    shares = (real / lengths[:, None])[..., None]
    variance = (shares * (frames - (shares * frames).sum(1, keepdim=True)).square()).sum(1)
    return {
        "generation": (frames - targets)[real].square().mean(1).sum(),
        "stop": functional.binary_cross_entropy_with_logits(stops[real], is_last[real].float(), reduction="sum"),
        "continuity": frames.diff(dim=1)[real[:, 1:]].abs().mean(1).sum(),
        # The root's slope is infinite at 0, which is just where frozen output lies.
        "variance": -(torch.sqrt(variance + 1e-8).mean(1) * lengths).sum(),
        "rotation": frames[real][:, list(rotation_dims)].abs().mean(1).sum(),
    }
