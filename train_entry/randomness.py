"""Random numbers that depend only on what they are for, so that no generator's state is ever stored."""

import hashlib

import numpy as np


def seed_for(*purpose: int | str) -> int:
    """A 63-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest(), "little") >> 1


def permutation(count: int, *purpose: int | str) -> np.ndarray:
    # RandomState is the one generator whose stream NumPy promises never to change.
    order = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
    np.random.RandomState(list(divmod(seed_for(*purpose), 2**32))).shuffle(order)
    return order
