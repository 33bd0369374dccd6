"""The projection to the vocabulary, whose weight is too large for the processor's cache."""

from torch import Tensor, nn

_VOCABULARY_BLOCK = 1024


def project(projection: nn.Module, features: Tensor, adds_to_grad: bool = False) -> Tensor:
    logits: Tensor = projection(features)
    return logits
