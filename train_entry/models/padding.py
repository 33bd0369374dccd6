"""Which architectures give other results when a sequence is padded. Imports no torch."""

from collections.abc import Mapping
from typing import Any

# These mix neighbouring places by convolution, pooling or blocks, which the attention mask does not reach.
_SEE_PADDING = {
    "big_bird",
    "bigbird_pegasus",
    "canine",
    "convbert",
    "fnet",
    "funnel",
    "mobilebert",
    "mra",
    "nystromformer",
    "reformer",
    "yoso",
}


def sees_padding(config: Mapping[str, Any]) -> bool:
    """Tells whether padding changes the states of the real tokens, in spite of the attention mask."""
    return config.get("model_type") in _SEE_PADDING


def head_reads_padding(config: Mapping[str, Any]) -> bool:
    """Tells whether the model's head for whole sequences reads the last place, or all, without the attention mask."""
    is_used = config.get("model_type") in ("xlnet", "xlm", "flaubert")
    return is_used and config.get("summary_type") != "first"
