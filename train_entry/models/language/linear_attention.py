"""Keeps the examples of a packed batch apart in Qwen3.5's linear attention, which has a state and a convolution.

transformers' own way needs both `fla` and `causal-conv1d`, and a GPU. Here the layer gets a row for each example, so
its kernels run as in the stock model, whichever they are. The padding lies behind every real token, and needs no mask.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from train_entry.console import log
from train_entry.distributed.forward_wrapping import wrap_forward
from train_entry.models.language.attention import SequenceAttention

LINEAR_ATTENTION_DECODERS = ("qwen3_5_moe_text", "qwen3_5_text")


def keep_examples_apart(decoder: Any) -> None:
    """Lets the decoder's linear attention take packed rows. That lasts, since a backward pass may recompute it."""
    if hasattr(decoder, "takes_packed_rows"):
        return
    decoder.takes_packed_rows = True
    for layer in decoder.layers:
        if hasattr(layer, "linear_attn"):
            wrap_forward(layer.linear_attn, _in_padded_groups)
    # transformers takes `fla` wherever it can import it, and has no switch for that.
    if sys.modules.get("fla") and torch.are_deterministic_algorithms_enabled():
        log.warning(
            "train.exact: on a GPU, fla chooses its kernels by timing them, so the bits may differ between processes. "
            "For the same bits, use an environment without fla."
        )


@torch.compiler.disable
def _in_padded_groups(
    forward: Callable[..., Tensor],
    hidden_states: Tensor,
    *arguments: Any,
    causal_attention: SequenceAttention | None = None,
    **keywords: Any,
) -> Tensor:
    """Takes (1, rows, hidden_size) if the model's caller gave `causal_attention`, and else changes nothing."""
    if causal_attention is None:
        return forward(hidden_states, *arguments, **keywords)
    layout = causal_attention.query_layout
    return layout.unpad([forward(group, *arguments, **keywords) for group in layout.pad(hidden_states[0])])[None]
