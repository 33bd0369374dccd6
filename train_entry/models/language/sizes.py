"""The sizes that decide how much memory a language model trains in. This module imports no torch."""

CPU_PASS_TOKENS = {4: 896, 2: 1280}
"""On CPU, a decoder's adapter trains on so many tokens at a time, by the bytes of a value. More gain little speed."""
FOUR_BIT_PASS_TOKENS = 768
"""The same in fp32 on a base in 4 bits, which is chosen to save memory, and so gives up some speed for that."""
MOST_TRAINED_SHARE_FOR_PASSES = 0.1
"""The passes need a second copy of the gradients, so they are made only if few of the weights train."""

_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}
_FEWEST_CHUNK_ROWS = 128


def chunk_rows(vocabulary_size: int, device_type: str) -> int:
    """Returns the most target tokens whose logits exist at once."""
    return max(_FEWEST_CHUNK_ROWS, _CHUNK_LOGITS[device_type] // vocabulary_size)
