"""Causal attention by blocks gives the textbook formula's outputs and gradients."""

import numpy as np
import pytest
import torch

from train_entry.models.kernels import causal_attention
from train_entry.models.kernels.causal_attention import BlockLayout, blocked_attention


def formula(query, key, value, lengths):
    sequence = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths))
    key, value = (each.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = 0.3 * torch.einsum("qhd,khd->hqk", query.double(), key)
    probabilities = scores.masked_fill(~(sequence[:, None] == sequence).tril(), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", probabilities, value)


def errors(lengths, key_heads, dtype, key_offset=0.0):
    """Returns the relative errors of the output and of the three gradients."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(lengths.sum(), heads, 16) for heads in (4, key_heads, key_heads))
    inputs = [each.to(dtype).requires_grad_() for each in (query, key + key_offset, value)]
    direction = torch.randn_like(query).to(dtype)
    outputs = blocked_attention(*inputs, BlockLayout.from_lengths(lengths), 0.3), formula(*inputs, lengths)
    found, expected = ((each, *torch.autograd.grad(each, inputs, direction.to(each.dtype))) for each in outputs)
    return [((ours - exact).double().norm() / exact.norm()).item() for ours, exact in zip(found, expected, strict=True)]


@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize("lengths", [[32], [33, 1, 64, 95, 31], [130, 257, 64]])
def test_outputs_and_gradients_in_fp32(lengths, key_heads):
    assert max(errors(np.array(lengths), key_heads, torch.float32)) < 2e-6


@pytest.mark.parametrize("longest_kept", [0, 512])
@pytest.mark.parametrize("has_bf16", [False, True])
def test_outputs_and_gradients_in_bf16(has_bf16, longest_kept, monkeypatch):
    monkeypatch.setattr(causal_attention, "onednn_types", lambda: {torch.bfloat16} if has_bf16 else set())
    monkeypatch.setattr(causal_attention, "_LONGEST_KEPT", longest_kept)
    assert max(errors(np.array([33, 70, 5]), 2, torch.bfloat16)) < 1e-2
    # Keys with a large bias, as Qwen2 has, make scores that 16 bits would round by whole units.
    assert errors(np.array([33, 70, 5]), 2, torch.bfloat16, key_offset=60.0)[0] < 1e-2


@pytest.mark.parametrize("lengths", [[20, 31], [4096], [1000] + [10] * 30])
def test_short_long_and_uneven_sequences_are_left_to_the_fused_kernel(lengths):
    assert BlockLayout.from_lengths(np.array(lengths)) is None
