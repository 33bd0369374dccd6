"""Multiplies matrices in torch's fastest way, as the yardstick for the others. It counts operations for tokens."""

import math
import sys
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

SECONDS = 3.0
# Rows, inputs and outputs of a linear layer.
CPU_SHAPES = [(512, 512, 512), (1024, 768, 768), (2048, 512, 2048), (1536, 1536, 1536)]
GPU_SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192)]


@dataclass(frozen=True)
class Product:
    name: str
    flops: int
    compute: Callable[[], Tensor]

    def run(self, repeats: int = 1) -> None:
        for _ in range(repeats):
            result = self.compute()
        result[0, 0].item()

    def rate(self) -> float:
        """Returns the operations per second of the fastest of a few calls, of which the first plans the kernel."""
        return self.flops / min(timeit.repeat(self.run, number=1, repeat=3))


def products(dtype: torch.dtype) -> Iterator[Product]:
    device, shapes = ("cuda", GPU_SHAPES) if torch.cuda.is_available() else ("cpu", CPU_SHAPES)
    has_onednn = device == "cpu" and torch.backends.mkldnn.is_available()
    for rows, inputs, outputs in shapes:
        left, right = (torch.randn(size, inputs, device=device, dtype=dtype) for size in (rows, outputs))
        ways = {"torch.mm": partial(torch.mm, left, right.T, out=left.new_empty(rows, outputs))}
        if has_onednn and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            packed = torch.ops.mkldnn._reorder_linear_weight(right, rows)
            for name, weight in (("oneDNN", right), ("oneDNN, packed", packed)):
                ways[name] = partial(torch.ops.mkldnn._linear_pointwise, left, weight, None, "none", [], "")
        for name, compute in ways.items():
            yield Product(f"{name}, {rows}×{inputs}×{outputs}", 2 * rows * inputs * outputs, compute)


def main(precision: str, steps: int) -> None:
    rates = {product: product.rate() for product in products(getattr(torch, precision))}
    best = max(rates, key=rates.__getitem__)
    repeats = math.ceil(SECONDS / steps * rates[best] / best.flops)
    print("fastest", best.name)
    print("start", flush=True)
    for _ in range(steps):
        best.run(repeats)
        print("step", repeats * best.flops, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
