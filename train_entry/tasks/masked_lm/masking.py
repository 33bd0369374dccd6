"""Which tokens are masked: a pure function of the seed, the epoch, the example and the position."""

from collections.abc import Collection

import numpy as np

from train_entry.models.tokens import spans
from train_entry.randomness import uniform


class Masker:
    def __init__(self, probability: float, mask_id: int, special_ids: Collection[int], vocabulary_size: int) -> None:
        self.probability = probability
        self.mask_id = mask_id
        self._special = np.array(sorted(special_ids))
        self._ordinary = np.setdiff1d(np.arange(vocabulary_size), self._special)

    def mask(
        self, ids: np.ndarray, lengths: np.ndarray, examples: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids that the model sees, and the chosen places. Of those, 80% are masked, 10% random and 10% kept."""
        counters = spans(examples.astype(np.int64) << 24, lengths)
        places = np.flatnonzero((uniform(counters, seed) < self.probability) & ~np.isin(ids, self._special))
        treatment, replacement = (uniform(counters[places], seed + offset) for offset in (1, 2))
        seen = ids.copy()
        random_ids = self._ordinary[(replacement * len(self._ordinary)).astype(np.int64)]
        seen[places] = np.select([treatment < 0.8, treatment < 0.9], [self.mask_id, random_ids], ids[places])
        return seen, places
