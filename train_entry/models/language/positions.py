"""Rotary positions whose frequencies follow the longest sequence of a call: LongRoPE and dynamic scaling."""

from typing import Any

import numpy as np


def frequency_classes(config: Any, lengths: np.ndarray) -> np.ndarray:
    """Returns a number for each length, which grows with it. Sequences that have the same may share a call.

    LongRoPE has one set of frequencies up to the original context length, and another beyond it. Dynamic scaling has
    one up to the model's last position, and another for each greater length. Any other model has one class.
    """
    config = config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    classes = np.zeros_like(lengths)
    for parameters in (rope, *rope.values()):  # each type of layer may have its own
        kind = parameters.get("rope_type", "") if isinstance(parameters, dict) else ""
        if kind == "longrope":
            classes += lengths > parameters["original_max_position_embeddings"]
        elif "dynamic" in kind:
            classes += (lengths - config.max_position_embeddings).clip(0)
    return classes
