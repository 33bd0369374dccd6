"""Tells which architectures give other results when a sequence is padded. This module imports no torch."""

from collections.abc import Mapping
from typing import Any

# These mix neighbouring positions by convolution, pooling or blocks, which the attention mask does not reach.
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


def sees_padding(hf_config: Mapping[str, Any]) -> bool:
    """Tells whether padding changes the states of the real tokens, in spite of the attention mask."""
    return hf_config.get("model_type") in _SEE_PADDING


def head_reads_padding(hf_config: Mapping[str, Any]) -> bool:
    """Tells whether the sequence head reads the last position, or all of them, without the attention mask."""
    has_summary = hf_config.get("model_type") in ("xlnet", "xlm", "flaubert")
    return has_summary and hf_config.get("summary_type") != "first"
