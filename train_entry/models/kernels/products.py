"""A linear layer's three matrix products, through the library that `onednn` chooses. They record no gradient.

Several weights stand for one matrix, in which they lie one below the other.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from train_entry.distributed.deferred import Deferred, values_of
from train_entry.models.kernels.onednn import multiplying, padded_row_count, padded_rows, suits_onednn, uses_onednn

_MOST_JOINED_VALUES = 2**20
"""A copy of larger weights would cost more than the calls that it saves."""
_PACKED_FOR_ROWS = 64
PackedLayer = tuple[Tensor, Tensor | None]
"""A packed weight, and its bias."""


def multiply(
    inputs: Tensor, weights: Sequence[Tensor], bias: Tensor | None = None, added: Tensor | None = None
) -> Tensor:
    """Returns x W' + bias + added, as (rows, out_features) in the type of x. It may overwrite `added`.

    In 16 bits, `added` joins the sum before that is rounded.
    """
    rows, sizes = inputs.shape[0], [weight.shape[0] for weight in weights]
    if not rows:
        return inputs.new_empty(0, sum(sizes))
    bias = bias if bias is None else bias.to(inputs.dtype)
    if is_onednn := _takes_onednn(inputs, sum(sizes)):
        inputs, added = padded_rows(inputs), added if added is None else padded_rows(added)
    if is_onednn and all(weight.is_mkldnn and weight.dtype == inputs.dtype for weight in weights):
        biases = [None] * len(weights) if bias is None else _columns(bias, weights)
        output = _by_packed_weights(inputs, list(zip(weights, biases, strict=True)), added)
    else:
        weights = _joined_if_small([_plain(weight, inputs.dtype) for weight in weights], inputs.shape[0])
        if is_onednn and bias is not None and len(weights) == 1 and weights[0].is_contiguous():
            output = _onednn(inputs, weights[0], bias, added)  # torch would write the bias first, in a pass of its own
        else:
            with multiplying(is_onednn):
                output = _by_plain_weights(inputs, weights, bias, added)
    # A slice would be a view, which autograd lets no model change in place.
    return output if output.shape[0] == rows else output.resize_(rows, output.shape[1])


def input_gradient(grad: Tensor, weights: Sequence[Tensor], added: Tensor | None = None) -> Tensor:
    """Returns g W + added, as (rows, in_features) in the type of g. It may overwrite `added`."""
    weights = _joined_if_small([_plain(weight, grad.dtype) for weight in weights], grad.shape[0])
    with multiplying(_takes_onednn(grad, weights[0].shape[1])):
        for weight, columns in zip(weights, _columns(grad, weights), strict=True):
            added = columns @ weight if added is None else added.addmm_(columns, weight)
    assert added is not None
    return added


def weight_gradient(grad: Tensor, inputs: Tensor, added: Tensor | None = None) -> Tensor:
    """Returns g' x + added, as (out_features, in_features). It overwrites `added`."""
    with multiplying(_takes_onednn(grad, inputs.shape[1])):
        return grad.T @ inputs if added is None else added.addmm_(grad.T, inputs)


def packed(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the weight in oneDNN's own layout and that type, if all its products would go there, and else itself."""
    if isinstance(weight, Deferred) or not suits_onednn(weight, dtype, 1, weight.numel()):
        return weight
    values = torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(dtype).contiguous(), _PACKED_FOR_ROWS)
    return nn.Parameter(values, requires_grad=False)


def multiply_packed(values: Tensor, layers: Sequence[PackedLayer], gate: tuple[str, str] | None = None) -> Tensor:
    """Returns each layer's x W' + bias side by side, as (..., out_features). The layers have the type of x.

    It skips the choices of `multiply`, which would take a tenth of a small model's step in generation. With `gate`,
    oneDNN's name and algorithm of an activation, the result is activation(first output) * second output.
    """
    *leading, in_features = values.shape
    is_padded = (rows := math.prod(leading)) != padded_row_count(rows)
    inputs = padded_rows(values.reshape(rows, in_features)) if is_padded else values.contiguous()
    output: Tensor
    if gate:
        operator = torch.ops.mkldnn._linear_pointwise
        output = operator.binary(inputs, operator.default(inputs, *layers[0], gate[0], [], gate[1]), *layers[1], "mul")
    else:
        output = _by_packed_weights(inputs, layers, None)
    return output.resize_(*leading, output.shape[1]) if is_padded else output


def _by_plain_weights(inputs: Tensor, weights: Sequence[Tensor], bias: Tensor | None, added: Tensor | None) -> Tensor:
    if added is None and len(weights) == 1:
        return inputs @ weights[0].T if bias is None else torch.addmm(bias, inputs, weights[0].T)
    output = inputs.new_empty(inputs.shape[0], sum(weight.shape[0] for weight in weights)) if added is None else added
    for weight, columns in zip(weights, _columns(output, weights), strict=True):
        columns.addmm_(inputs, weight.T, beta=int(added is not None))
    return output if bias is None else output.add_(bias)


def _by_packed_weights(inputs: Tensor, layers: Sequence[PackedLayer], added: Tensor | None) -> Tensor:
    if len(layers) == 1:
        return _onednn(inputs, *layers[0], added)
    terms = [None] * len(layers) if added is None else _columns(added, [weight for weight, _ in layers])
    return torch.cat([_onednn(inputs, *layer, term) for layer, term in zip(layers, terms, strict=True)], -1)


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None, added: Tensor | None) -> Tensor:
    operator = torch.ops.mkldnn._linear_pointwise
    if added is None:
        output: Tensor = operator.default(inputs, weight, bias, "none", [], "")
    else:
        output = operator.binary(inputs, added.contiguous(), weight, bias, "add")
    return output


def _takes_onednn(values: Tensor, out_features: int) -> bool:
    # A backward pass that records gradients is itself to be differentiated, which rules out the resizing.
    return not torch.is_grad_enabled() and uses_onednn(values, values.dtype, out_features)


def _joined_if_small(weights: Sequence[Tensor], rows: int) -> Sequence[Tensor]:
    if len(weights) > 1 and rows >= weights[0].shape[1] and sum(map(Tensor.numel, weights)) <= _MOST_JOINED_VALUES:
        return [torch.cat(list(weights))]
    return weights


def _columns(values: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns each weight's part of the output features."""
    return [values] if len(weights) == 1 else values.split_with_sizes([weight.shape[0] for weight in weights], -1)


def _plain(weight: Tensor, dtype: torch.dtype) -> Tensor:
    weight = weight.to_dense() if weight.is_mkldnn else values_of(weight)
    return weight if weight.dtype == dtype else weight.to(dtype)
