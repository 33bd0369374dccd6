"""The distillation losses. Each unit, which is a text or a word, has a temperature of its own."""

import torch
from torch import Tensor

from train_entry.config.distill import Distill

_LOWEST_TEMPERATURE = 1e-2


def temperatures(config: Distill, student: Tensor, teacher: Tensor) -> Tensor:
    """Returns each unit's temperature, (units,), from the two models' logits, (units, labels).

    It is lower where the student has more to learn than in the rest of the micro-batch. `flsw` measures that by the
    cosine between the two models' logits, and `cwsm` by the student's highest probability.
    """
    student = student.detach()
    if config.temperature_schedule == "constant":
        return torch.full_like(student[:, 0], config.temperature)
    if config.temperature_schedule == "flsw":
        s, t = (logits / (logits.norm(dim=1, keepdim=True) + 1e-4) for logits in (student, teacher))
        weights = (1 - (s * t).sum(1)).clamp(min=0) ** config.gamma
    else:
        weights = 1 / (student.softmax(1).amax(1) + 1e-3)
    return (config.temperature + config.beta * (weights.mean() - weights)).clamp(min=_LOWEST_TEMPERATURE)


def distillation_sum(config: Distill, student: Tensor, teacher: Tensor) -> Tensor:
    """Returns the distillation loss summed over the units, from the two models' logits, (units, labels)."""
    student = student.to(teacher)
    temperature = temperatures(config, student, teacher)[:, None]
    if config.loss == "kd_mse":
        return ((student - teacher) / temperature).square().mean(1).sum()
    return -((teacher / temperature).softmax(1) * (student / temperature).log_softmax(1)).sum()
