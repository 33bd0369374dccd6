"""FlashAttention's variable-length kernel, which attends within the sequences of a packed batch on a GPU.

torch's public `varlen_attn` calls the same operators, but has no dropout, and no gradient that sinks could use.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from train_entry.models.text.tokens import array_to_device


@dataclass(frozen=True)
class Borders:
    """Where the packed sequences begin and end, in the kernel's terms."""

    cu_seqlens: Tensor
    longest: int

    @classmethod
    def from_lengths(cls, lengths: np.ndarray, device: torch.device) -> Self:
        return cls(array_to_device(np.append(0, lengths.cumsum()).astype(np.int32), device), int(lengths.max()))


def has_flash_kernel(query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0) -> bool:
    """Tells whether the kernel takes these inputs, each (tokens, heads, head_dim), on their GPU.

    torch knows which generations take which head sizes, with and without gradients and dropout. But it would pad a
    size that is no multiple of 8, as the variable-length operator does not.
    """
    if not query.is_cuda or query.shape[2] % 8:
        return False
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    mask, is_causal, enable_gqa = None, False, True
    inputs = torch.backends.cuda.SDPAParams(query, key, value, mask, dropout, is_causal, enable_gqa)
    return torch.backends.cuda.can_use_flash_attention(inputs)


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_borders: Borders,
    key_borders: Borders,
    dropout: float,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Returns the output, in the shape of `query`. Keys and values may have fewer heads.

    With `window`, a causal query sees so many keys, its own among them. `sinks`, (heads,), are scores that join each
    query's softmax and have no value.
    """
    borders = query_borders.cu_seqlens, key_borders.cu_seqlens, query_borders.longest, key_borders.longest
    arguments = *borders, dropout, is_causal
    options = {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})
    if sinks is None:
        output: Tensor = torch.ops.aten._flash_attention_forward(query, key, value, *arguments, False, **options)[0]
    else:
        output = _WithSinks.apply(query, key, value, sinks, arguments, options)
    return output


class _WithSinks(torch.autograd.Function):
    """Adds the sinks to the softmax's denominator, after the kernel has run without them.

    The kernel's backward pass takes the probabilities from the log-sum-exp that it is given, and their mean gradient
    from the output. So it is exact once both include the sinks. Autograd would treat the log-sum-exp as a constant.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, arguments: Any, options: Any
    ) -> Tensor:
        output: Tensor
        output, of_keys, *random_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *arguments, False, **options
        )
        logsumexp = of_keys.logaddexp(sinks.float()[:, None])  # (heads, tokens)
        output *= (of_keys - logsumexp).exp().T[..., None]
        ctx.save_for_backward(query, key, value, output, logsumexp, sinks, *random_state)
        ctx.arguments, ctx.options = arguments, options
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (query, key, value, output, logsumexp, sinks, *random_state) = grad_outputs, ctx.saved_tensors
        gradients = torch.ops.aten._flash_attention_backward(
            grad, query, key, value, output, logsumexp, *ctx.arguments, *random_state, **ctx.options
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            probabilities = (sinks.float()[:, None] - logsumexp).exp()
            grad_sinks = -(probabilities * (grad.float() * output).sum(2).T).sum(1)
        return *gradients, grad_sinks, None, None
