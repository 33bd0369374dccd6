"""DoRA's linear layer, which scales each output of LoRA's by a trained magnitude over the norm of its row of W + B A.

peft forms W + B A in each pass, with an identity matrix of the input's size. Here the norms come from the factors.
"""

from typing import Any

import torch
from torch import Tensor, nn

from train_entry.distributed.autocasting import autocast_type
from train_entry.distributed.forward_wrapping import is_watched
from train_entry.models.kernels import products
from train_entry.models.kernels.dropout import dropout_rate
from train_entry.models.kernels.linear import Factors, linear_map
from train_entry.models.kernels.projections import is_linear


def is_dora(module: Any) -> bool:
    """Tells whether the module is peft's linear layer with one adapter, which is a DoRA."""
    return is_linear(module) and len(getattr(module, "lora_A", ())) == 1 and bool(module.lora_magnitude_vector)


def dora_linear(module: Any, values: Tensor) -> Tensor | None:
    """Returns the output of a module that `is_dora`, or None if its own `forward` should compute that."""
    (name,), base = module.lora_A, module.base_layer
    layers = base, module.lora_A[name], module.lora_B[name]
    if module.merged or module.disable_adapters or not is_linear(base) or any(map(is_watched, layers)):
        return None
    weight, a, b = (layer.weight for layer in layers)
    if not (dtype := autocast_type(values)) and not weight.dtype == a.dtype == values.dtype:
        return None
    inputs = values.to(dtype or values.dtype)
    weight = weight.T if module.fan_in_fan_out else weight
    a, b = a.to(inputs.dtype), b.to(inputs.dtype) * module.scaling[name]
    # A scale is near 1, where 16 bits are coarse, so only its difference from 1 is rounded.
    gain = (module.lora_magnitude_vector[name].weight / _row_norms(module, weight, a, b) - 1).to(inputs.dtype)

    dropout = module.lora_dropout[name]
    kept = dropout(inputs) if isinstance(dropout, nn.Dropout) and dropout_rate(dropout) else inputs
    output = linear_map(kept, Factors([weight], None, a, b))
    output = torch.addcmul(output, output, gain).to(inputs.dtype)
    if kept is not inputs:  # what dropout took meets the frozen weight alone, as in peft
        output = output + linear_map(inputs - kept, Factors([weight]))
    return output if base.bias is None else output + base.bias.to(output.dtype)


@torch.no_grad()
def _row_norms(module: Any, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Returns the norm of each row of W + B A, (out_features,). DoRA gives these no gradient."""
    wide = torch.promote_types(a.dtype, torch.float32)
    frozen_squares = vars(module).setdefault("frozen_squares", {})
    with torch.autocast(a.device.type, enabled=False):
        if (key := (a.dtype, a.device)) not in frozen_squares:
            frozen_squares[key] = torch.linalg.vector_norm(weight.to(a.dtype), dim=1, dtype=wide).square()
        along_a, a, b = products.multiply(a, [weight]).T.to(wide), a.to(wide), b.to(wide)
        norms: Tensor = (frozen_squares[key] + ((2 * along_a + b @ (a @ a.T)) * b).sum(1)).sqrt()
    return norms
