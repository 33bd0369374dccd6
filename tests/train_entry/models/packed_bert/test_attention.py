"""Attention on packed sequences: the written-out backward pass, and a real GPU's variable-length kernel."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from train_entry.models.packed_bert import attention, cpu_attention
from train_entry.models.packed_bert.attention import PackedAttention

LENGTHS = np.array([3, 7, 1, 6, 2])


def inputs(queries=None, width=3, **options):
    torch.manual_seed(0)
    counts = (queries or LENGTHS.sum(), LENGTHS.sum(), LENGTHS.sum())
    return [torch.randn(count, 2, width, requires_grad=True, **options) for count in counts]


def attention_at(rows):
    attend = PackedAttention(LENGTHS, torch.device("cpu"))
    return attend.with_queries_at(torch.tensor(rows)) if rows else attend


def one_by_one(queries, keys, values, lengths):
    parts = zip(*(each.transpose(0, 1).split(list(lengths), 1) for each in (queries, keys, values)), strict=True)
    return torch.cat([functional.scaled_dot_product_attention(*part) for part in parts], 1).transpose(0, 1)


def block_diagonal(query, key, value):
    """The textbook formula over the whole batch, with a mask that keeps each token within its sequence."""
    sequence = torch.from_numpy(np.repeat(np.arange(len(LENGTHS)), LENGTHS))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5
    probabilities = scores.masked_fill(sequence[:, None] != sequence, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", probabilities, value)


@pytest.mark.parametrize("dropout_p", [0.0, 1e-12], ids=["fused", "written out"])
@pytest.mark.parametrize("rows", [None, [18, 0, 4, 17, 3], [10]])
def test_outputs_equal_the_formula(monkeypatch, rows, dropout_p):
    monkeypatch.setitem(attention.MAX_PADDING, "cpu", 2)
    query, key, value = inputs()
    found = attention_at(rows)(query[rows or slice(None)], key, value, torch.nn.Dropout(dropout_p))
    torch.testing.assert_close(found, block_diagonal(query, key, value)[rows or slice(None)])


@pytest.mark.parametrize("rows", [None, [18, 0, 4, 17, 3], [10]])
def test_inference_equals_the_formula_in_short_and_long_groups(monkeypatch, rows):
    monkeypatch.setitem(attention.MAX_PADDING, "cpu", 4)
    monkeypatch.setattr(cpu_attention, "SHORT_SEQUENCE", 4)
    monkeypatch.delattr(PackedAttention, "_padded")
    query, key, value = inputs()
    with torch.no_grad():
        found = attention_at(rows)(query[rows or slice(None)], key, value, torch.nn.Dropout(0.1).eval())
    torch.testing.assert_close(found, block_diagonal(query, key, value)[rows or slice(None)])


@pytest.mark.parametrize("rows", [None, [18, 0, 4, 17, 3], [10]])
def test_gradients_with_dropout_equal_finite_differences(rows, monkeypatch):
    monkeypatch.setitem(attention.MAX_PADDING, "cpu", 2)

    def attend(*tensors):
        torch.manual_seed(1)
        return attention_at(rows)(*tensors, torch.nn.Dropout(0.3))

    assert torch.autograd.gradcheck(attend, inputs(rows and len(rows), dtype=torch.float64))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_variable_length_kernel(dtype):
    tensors = inputs(width=64, device="cuda", dtype=dtype)
    if not attention.has_flash_kernel(*tensors):
        pytest.skip("this GPU has no FlashAttention")
    attend = PackedAttention(LENGTHS, tensors[0].device)
    found, expected = attend(*tensors, torch.nn.Dropout(0.0)), one_by_one(*tensors, LENGTHS)
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0.03)
    gradients = (torch.autograd.grad(output.sin().sum(), tensors) for output in (found, expected))
    torch.testing.assert_close(*gradients, atol=0.1, rtol=0.05)
    assert not attend(*tensors, torch.nn.Dropout(0.5)).allclose(found, atol=0.1)
