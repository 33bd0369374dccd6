"""The sizes that decide how much memory a language model trains in. This module imports no torch."""

from train_entry.storage.records import Value

CPU_PASS_TOKENS = 1024
"""On CPU, a decoder's adapter trains on so many tokens at a time. More are no faster, and only fill the memory."""
MOST_TRAINED_SHARE_FOR_PASSES = 0.1
"""The passes need a second copy of the gradients, so they are made only if few of the weights train."""

_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}
_FEWEST_CHUNK_ROWS = 128


def chunk_rows(vocabulary_size: int, device_type: str) -> int:
    """Returns the most target tokens whose logits exist at once."""
    return max(_FEWEST_CHUNK_ROWS, _CHUNK_LOGITS[device_type] // vocabulary_size)


class ModelSizes(Value):
    """What a model's config says about its size."""

    weights: int
    adapter_weights: int
    """Those that `model.lora` adds, or would add with its defaults."""
    block_weights: int
    """The matrices of the largest block, which a sharded model gathers together."""
    weights_outside_blocks: int
    """All but the blocks' matrices. A sharded model has them whole throughout a step."""
    vocabulary: int
    hidden_size: int
    layers: int
    activations: int
    """The numbers that all the layers keep of one token for the backward pass."""
    longest_example: int
    """The most tokens that an example can have, with those of a separate target."""
    is_encoder_decoder: bool
