"""A linear layer's three matrix products, through the fastest library for the device. They record no gradient.

torch multiplies in fp32 with MKL, which leaves out AVX-512 on AMD's processors. oneDNN, which torch also has, is over
twice as fast there. The choice follows the processor and the shapes, and never a timing, so a run's bits repeat.

Several weights stand for one matrix, in which they lie one below the other.
"""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from train_entry.distributed.autocasting import autocast_type

PackedLayer = tuple[Tensor, Tensor | None]
"""A packed weight, and its bias."""

_SMALLEST_PRODUCT = 2**26
"""The multiplications below which oneDNN's call costs more than it saves."""
_LARGE_WEIGHT = 100_000
"""oneDNN reads a weight of so many values faster, even for a single row."""
_MOST_JOINED_VALUES = 2**22
"""On a GPU, a copy of larger weights would cost more than the calls that it saves."""
_ROW_COUNT_BITS = 4
_PACKED_FOR_ROWS = _FEWEST_FILLED_ROWS = 64


@functools.cache
def onednn_types() -> frozenset[torch.dtype]:
    """Returns the types in which this machine's CPU multiplies with oneDNN."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return frozenset()
    cpuinfo = Path("/proc/cpuinfo")
    words = cpuinfo.read_text().partition("\n\n")[0].split() if cpuinfo.exists() else []
    marks = {torch.float32: "AuthenticAMD", torch.bfloat16: "avx512_bf16"}
    return frozenset(dtype for dtype, mark in marks.items() if mark in words)


def uses_onednn(values: Tensor, dtype: torch.dtype, out_features: int) -> bool:
    """Tells whether oneDNN multiplies these values, (..., in_features), in that type."""
    in_features = values.shape[-1]
    return _suits_onednn(values, dtype, values.numel() // max(1, in_features), in_features * out_features)


def padded_row_count(rows: int) -> int:
    """Rounds up to one of 8 counts between two powers of two. oneDNN plans a kernel of 0.5 MB for each shape."""
    step = 1 << max(0, rows.bit_length() - _ROW_COUNT_BITS)
    step = step if rows <= 8 else max(step, 4)
    return -(-rows // step) * step


def filler_count(ids: Tensor) -> int:
    """Returns the rows to add to a batch of these token ids, so that none of its products needs a padded copy."""
    rows = len(ids)
    is_padded = _suits_onednn(ids, autocast_type(ids) or torch.float32, rows, _LARGE_WEIGHT)
    return padded_row_count(rows) - rows if is_padded and rows >= _FEWEST_FILLED_ROWS else 0


def with_filler_rows(values: Tensor, out_features: int) -> Tensor:
    """Returns the values as a matrix. If oneDNN would pad that for a product, it is padded now, once for all."""
    rows = values.reshape(-1, values.shape[-1])
    return _padded(rows) if uses_onednn(rows, autocast_type(rows) or rows.dtype, out_features) else rows


def packed(weight: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    """Returns the weight in oneDNN's own layout and that type, if all its products would go there, and else itself."""
    if not _suits_onednn(weight, dtype, 1, weight.numel()):
        return weight
    values = torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(dtype).contiguous(), _PACKED_FOR_ROWS)
    return nn.Parameter(values, requires_grad=False)


def multiply(
    inputs: Tensor, weights: Sequence[Tensor], bias: Tensor | None = None, added: Tensor | None = None
) -> Tensor:
    """Returns x W' + bias + added, as (rows, out_features) in the type of x. It may overwrite `added`.

    In 16 bits, `added` joins the sum before that is rounded.
    """
    sizes = [weight.shape[0] for weight in weights]
    if not inputs.shape[0]:
        return inputs.new_empty(0, sum(sizes))
    bias = bias if bias is None else bias.to(inputs.dtype)
    if _takes_onednn(inputs, sum(sizes)):
        rows, inputs = len(inputs), _padded(inputs)
        added = added if added is None else _padded(added)
        if len(weights) == 1 or (rows >= inputs.shape[1] and not weights[0].is_mkldnn):
            return _cut(_onednn(inputs, _joined(weights, inputs.dtype), bias, added), rows)
        # The operator cannot write into a part of a matrix, and with so few rows the outputs are the smaller copy.
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        terms = [None] * len(sizes) if added is None else [each.contiguous() for each in added.split(sizes, 1)]
        parts = zip(weights, biases, terms, strict=True)
        return _cut(torch.cat([_onednn(inputs, _joined([w], inputs.dtype), b, term) for w, b, term in parts], 1), rows)

    is_small = len(inputs) >= inputs.shape[1] and sum(sizes) * inputs.shape[1] <= _MOST_JOINED_VALUES
    if added is None and (len(weights) == 1 or is_small):
        weight = _joined([_dense(weight) for weight in weights], inputs.dtype)
        return inputs @ weight.T if bias is None else torch.addmm(bias, inputs, weight.T)
    output = inputs.new_empty(len(inputs), sum(sizes)) if added is None else added
    for weight, columns in zip(weights, output.split(sizes, 1), strict=True):
        columns.addmm_(inputs, _dense(weight).to(inputs.dtype).T, beta=int(added is not None))
    return output if bias is None else output.add_(bias)


def multiply_packed(values: Tensor, layers: Sequence[PackedLayer], gate: tuple[str, str] | None = None) -> Tensor:
    """Returns each layer's x W' + bias side by side, as (..., out_features). The layers have the type of x.

    It skips the choices of `multiply`, which would take a tenth of a small model's step in generation. With `gate`,
    oneDNN's name and algorithm of an activation, the result is activation(first output) * second output.
    """
    *leading, in_features = values.shape
    is_padded = (rows := math.prod(leading)) != padded_row_count(rows)
    inputs = _padded(values.reshape(rows, in_features)) if is_padded else values.contiguous()
    output: Tensor
    if gate:
        operator = torch.ops.mkldnn._linear_pointwise
        output = operator.binary(inputs, operator.default(inputs, *layers[0], gate[0], [], gate[1]), *layers[1], "mul")
    elif len(layers) == 1:
        output = _onednn(inputs, *layers[0], None)
    else:
        output = torch.cat([_onednn(inputs, *layer, None) for layer in layers], -1)
    return output.resize_(*leading, output.shape[1]) if is_padded else output


def input_gradient(grad: Tensor, weights: Sequence[Tensor], added: Tensor | None = None) -> Tensor:
    """Returns g W + added, as (rows, in_features) in the type of g. It may overwrite `added`."""
    if _takes_onednn(grad, weights[0].shape[1]):
        return multiply(grad, [_joined([_dense(weight) for weight in weights], grad.dtype).T], None, added)
    for weight, columns in zip(weights, grad.split([weight.shape[0] for weight in weights], 1), strict=True):
        weight = _dense(weight).to(grad.dtype)
        added = columns @ weight if added is None else added.addmm_(columns, weight)
    assert added is not None
    return added


def weight_gradient(grad: Tensor, inputs: Tensor) -> Tensor:
    """Returns g' x, as (out_features, in_features)."""
    if not _takes_onednn(grad, inputs.shape[1]):
        return grad.T @ inputs
    grad, inputs = _padded(grad), _padded(inputs)
    if grad.dtype != torch.float32:  # torch hands these to oneDNN itself
        return grad.T @ inputs
    if grad.shape[1] <= inputs.shape[1]:
        return _onednn(grad.T, inputs.T, None, None)
    # The first operator would transpose g, which takes longer than these copies.
    weight = grad.new_empty(()).expand(grad.shape[1], inputs.shape[1])
    return torch.mkldnn_linear_backward_weights(grad.to_mkldnn(), inputs.to_mkldnn(), weight, False)[0]


def _suits_onednn(like: Tensor, dtype: torch.dtype, rows: int, weight_size: int) -> bool:
    is_large = rows > 0 and (weight_size >= _LARGE_WEIGHT or rows * weight_size >= _SMALLEST_PRODUCT)
    return is_large and like.is_cpu and dtype in onednn_types() and bool(torch.backends.mkldnn.enabled)


def _takes_onednn(values: Tensor, out_features: int) -> bool:
    # A backward pass that records gradients is itself to be differentiated, and oneDNN's operators cannot be.
    return uses_onednn(values, values.dtype, out_features) and not torch.is_grad_enabled()


def _padded(values: Tensor) -> Tensor:
    """Returns the matrix in one block of memory, with rows of zeros up to `padded_row_count`."""
    missing = padded_row_count(len(values)) - len(values)
    return torch.cat([values, values.new_zeros(missing, values.shape[1])]) if missing else values.contiguous()


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None, added: Tensor | None) -> Tensor:
    operator = torch.ops.mkldnn._linear_pointwise
    if added is None:
        output: Tensor = operator.default(inputs, weight, bias, "none", [], "")
    else:
        output = operator.binary(inputs, added, weight, bias, "add")
    return output


def _joined(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Returns the weights as one matrix of that type, whose rows or columns lie in one block of memory."""
    weight = weights[0] if len(weights) == 1 else torch.cat(list(weights))
    if weight.is_mkldnn and weight.dtype == dtype:
        return weight
    weight = _dense(weight).to(dtype)
    return weight if weight.T.is_contiguous() else weight.contiguous()


def _dense(weight: Tensor) -> Tensor:
    return weight.to_dense() if weight.is_mkldnn else weight


def _cut(output: Tensor, rows: int) -> Tensor:
    """Drops the padding. A slice would be a view, which autograd lets no model change in place."""
    return output if len(output) == rows else output.resize_(rows, output.shape[1])
