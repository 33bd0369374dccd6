"""The distillation losses, with a temperature for each unit."""

import torch
from torch import Tensor

from train_entry.config.distill import Distill

_LOWEST_TEMPERATURE = 1e-2


def temperatures(keys: Distill, student: Tensor, teacher: Tensor) -> Tensor:
    """Lower where the student has more to learn, relative to the rest of the slice."""
    student = student.detach()
    if keys.temperature_schedule == "constant":
        return torch.full_like(student[:, 0], keys.temperature)
    if keys.temperature_schedule == "flsw":
        s, t = (logits / (logits.norm(dim=1, keepdim=True) + 1e-4) for logits in (student, teacher))
        weights = (1 - (s * t).sum(1)).clamp(min=0) ** keys.gamma
    else:
        weights = 1 / (student.softmax(1).amax(1) + 1e-3)
    return (keys.temperature + keys.beta * (weights.mean() - weights)).clamp(min=_LOWEST_TEMPERATURE)


def distillation_sum(keys: Distill, student: Tensor, teacher: Tensor) -> Tensor:
    """Summed over the units."""
    student = student.to(teacher)
    temperature = temperatures(keys, student, teacher)[:, None]
    if keys.loss == "kd_mse":
        return ((student - teacher) / temperature).square().mean(1).sum()
    return -((teacher / temperature).softmax(1) * (student / temperature).log_softmax(1)).sum()
