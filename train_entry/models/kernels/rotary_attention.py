"""The attention layer of the Llama family, with one product for q, k and v, and a rotary embedding without copies."""

from typing import Any

import torch
from torch import Tensor

from train_entry.models.kernels.projections import joined

_FAMILIES = ("Gemma", "Gemma2", "Gemma3", "Granite", "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
ROTARY_ATTENTIONS = {f"{family}Attention" for family in (*_FAMILIES, "SmolLM3")}
_WINDOW_IN_CONFIG = ("MistralAttention", "MixtralAttention")


def rotary_attention(
    module: Any,
    *unknown: Any,
    hidden_states: Tensor | None = None,
    position_embeddings: tuple[Tensor, Tensor] | None = None,
    attention_mask: Tensor | None = None,
    cache: Any = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None] | None:
    """Returns the result of one of `ROTARY_ATTENTIONS`, or None unless its input is a packed batch."""
    from train_entry.models.language.attention import PACKED, packed_attention  # which imports transformers

    is_packed = module.config._attn_implementation == PACKED and attention_mask is None and cache is None
    if unknown or hidden_states is None or position_embeddings is None or not is_packed:
        return None
    states = joined((module.q_proj, module.k_proj, module.v_proj), hidden_states).unflatten(-1, (-1, module.head_dim))
    key_heads = module.config.num_key_value_heads
    heads = (states.shape[2] - 2 * key_heads, key_heads, key_heads)
    cos, sin = (each.to(states.dtype)[:, :, None] for each in position_embeddings)
    if hasattr(module, "q_norm"):
        query, key, value = states.split(heads, 2)
        query, key = module.q_norm(query), module.k_norm(key)
        query, key = (rotated(each.to(states.dtype), cos, sin, each.shape[2]) for each in (query, key))
        value = value.contiguous()  # a view would keep all of `states`
    elif getattr(module, "use_rope", True):
        query, key, value = rotated(states, cos, sin, heads[0] + key_heads).split(heads, 2)
    else:
        query, key, value = states.split(heads, 2)

    has_window = module.config if type(module).__name__ in _WINDOW_IN_CONFIG else module
    output, weights = packed_attention(
        module,
        *(each.transpose(1, 2) for each in (query, key, value)),
        None,
        dropout=module.attention_dropout if module.training else 0.0,
        scaling=module.scaling,
        sliding_window=getattr(has_window, "sliding_window", None),
        softcap=module.attn_logit_softcapping if type(module).__name__ == "Gemma2Attention" else None,
        **keywords,
    )
    return module.o_proj(output.flatten(2)), weights


def rotated(states: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Returns the states, (batch, tokens, all heads, head_dim), with the rotary embedding on the first `heads`."""
    if not torch.is_grad_enabled():
        return _rotate(states, cos, sin, heads, 1)
    output: Tensor = _Rotation.apply(states, cos, sin, heads, 1)
    return output


def _rotate(states: Tensor, cos: Tensor, sin: Tensor, heads: int, sign: int) -> Tensor:
    output, half = states.new_empty(states.shape), states.shape[3] // 2
    source, target, sin = states[:, :, :heads], output[:, :, :heads], sin[..., :half]
    torch.mul(source, cos, out=target)
    target[..., :half].addcmul_(source[..., half:], sin, value=-sign)
    target[..., half:].addcmul_(source[..., :half], sin, value=sign)
    output[:, :, heads:] = states[:, :, heads:]
    return output


class _Rotation(torch.autograd.Function):
    """A rotation's gradient is the output's, turned back by the same angles."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, heads: int, sign: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.back = heads, -sign
        return _rotate(states, cos, sin, heads, sign)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotation.apply(*grad_outputs, *ctx.saved_tensors, *ctx.back), None, None, None, None
