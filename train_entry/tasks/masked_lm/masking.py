"""Chooses the tokens to mask, as a pure function of the seed, the epoch, the example and the position."""

from collections.abc import Collection

import numpy as np

from train_entry.models.text.tokens import concat_ranges
from train_entry.randomness import uniform


class Masker:
    """BERT's masking: of the chosen tokens, 80% become the mask token, 10% a random token, and 10% stay."""

    def __init__(self, probability: float, mask_id: int, special_ids: Collection[int], vocabulary_size: int) -> None:
        self.probability = probability
        self.mask_id = mask_id
        self._special = np.array(sorted(special_ids))
        self._ordinary = np.setdiff1d(np.arange(vocabulary_size), self._special)

    def mask(
        self, ids: np.ndarray, lengths: np.ndarray, examples: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids that the model sees, (tokens,), and the chosen positions among them.

        `ids` holds packed sequences of the given `lengths`, and `examples` has each one's index in its split.
        """
        counters = concat_ranges(examples.astype(np.int64) << 24, lengths)
        positions = np.flatnonzero((uniform(counters, seed) < self.probability) & ~np.isin(ids, self._special))
        treatment, replacement = (uniform(counters[positions], seed + offset) for offset in (1, 2))
        masked_ids = ids.copy()
        random_ids = self._ordinary[(replacement * len(self._ordinary)).astype(np.int64)]
        masked_ids[positions] = np.select(
            [treatment < 0.8, treatment < 0.9], [self.mask_id, random_ids], ids[positions]
        )
        return masked_ids, positions
