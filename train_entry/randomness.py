"""Random numbers that depend only on what they are for, so that no generator's state is ever stored."""

import hashlib

import numpy as np


def seed_for(*purpose: int | str) -> int:
    """Returns a 63-bit seed that is a hash of `purpose`, such as (the run's seed, "examples", the epoch)."""
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest(), "little") >> 1


def permutation(count: int, *purpose: int | str) -> np.ndarray:
    """Returns the numbers below `count`, in an order that depends only on `purpose`."""
    # RandomState is the one generator whose stream NumPy promises never to change.
    order = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
    np.random.RandomState(list(divmod(seed_for(*purpose), 2**32))).shuffle(order)
    return order


def uniform(counters: np.ndarray, seed: int) -> np.ndarray:
    """Returns a number in [0, 1) for each counter, which depends only on it and the seed. The hash is SplitMix64."""
    state = (counters.astype(np.uint64) + np.uint64(seed_for(seed))) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return ((state ^ (state >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53
