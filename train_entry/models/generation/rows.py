"""A prompt's state while it generates."""

from dataclasses import dataclass, field

import numpy as np

MOST_ROWS = 128
"""The rows that generate at once. The token budget does not count their logits."""


@dataclass(eq=False)
class Row:
    """One prompt with its seed and its limits, and what it has generated."""

    prompt: np.ndarray
    seed: int
    fewest: int
    most: int
    """The fewest and the most new tokens."""
    start_token: int | None = None
    """The token with which an encoder-decoder's decoder begins, behind the prompt."""
    new: list[int] = field(default_factory=list)
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """Its slots in the KV cache, for the prompt and for all that may follow."""
    cached: int = 0
    """The number of its tokens that the cache has."""

    @property
    def opening(self) -> np.ndarray:
        """The tokens that the decoder has before the new ones."""
        return self.prompt if self.start_token is None else np.array([self.start_token])

    @property
    def length(self) -> int:
        """The number of its tokens so far."""
        return len(self.prompt) + (self.start_token is not None) + len(self.new)

    @property
    def room(self) -> int:
        """The number of slots that it needs. The last new token is never run through the model."""
        return len(self.prompt) + (self.start_token is not None) + self.most - 1

    def history(self) -> np.ndarray:
        """Returns the decoder's tokens, which `generate` would give its logits processors."""
        return np.concatenate([self.opening, np.array(self.new, np.int64)])
