"""The losses of `wnut-ner` and `gsm8k-lora` in bf16 on CPU, beside those in fp32. It fails if they are 2% apart.

Usage: python -m benchmarks.bf16_loss [--steps N] [--own-products] [WORKLOAD...]

In bf16, LoRA's base is in bf16 too, as by default. A CPU without bf16 instructions multiplies such matrices 10 to 25
times more slowly. So the products are computed as hardware with bf16 does: from the bf16 values, with sums in fp32, and
with one rounding at the end. `--own-products` leaves them to torch.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from train_entry import Trainer, load_experiment
from train_entry.console import print_columns
from train_entry.distributed.devices import map_tensors
from train_entry.runs.folder import RunFolder

WORKLOADS = {"wnut-ner": "experiments", "gsm8k-lora": "experiments-next"}
"""The folder of each workload's experiment file, in `PODTRAIN_SHARED`."""
TOLERANCE = 0.02

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm)


class ProductsInFp32(TorchDispatchMode):
    """Computes each product of bf16 matrices with the fp32 kernel, and rounds the result to bf16."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket not in _PRODUCTS or any(each.dtype != torch.bfloat16 for each in args[:2]):
            return func(*args, **kwargs)
        result = func(*map_tensors(args, Tensor.float), **map_tensors(kwargs, Tensor.float))
        target = args[0] if func.overloadpacket is aten.addmm_ else kwargs.get("out")
        return result.bfloat16() if target is None else target.copy_(result)


def check_products() -> None:
    """Holds `ProductsInFp32` to torch's own product, whose sums have another order."""
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    with ProductsInFp32():
        ours = left @ right
    share = (ours == left @ right).float().mean().item()
    print(f"Products of bf16 matrices use the fp32 kernel. In one of them, {share:.2%} of the values are torch's own.")
    if share < 0.99:
        sys.exit("That is too few. Add --own-products.")


def losses(file: Path, precision: str, steps: int | None) -> dict[str, float]:
    """Trains the experiment, and returns its mean training loss and its last validation loss."""
    keys = {"train.precision": precision, "train.device": "cpu", "validation.examples": 0}
    length = {"train.epochs": None, "train.max_steps": steps} if steps else {}
    with tempfile.TemporaryDirectory() as scratch:
        started = time.monotonic()
        trainer = Trainer(load_experiment(file, keys | length | {"output": scratch}))
        validation_loss = trainer.fit().metrics["loss"]
        rows = [row for row in RunFolder(trainer.experiment.output).history() if row["split"] == "train"]
    types = sorted({str(weight.dtype) for weight in trainer.model.parameters()})
    print(f"{file.stem} in {precision}: {len(rows)} steps in {time.monotonic() - started:.0f} s, weights in {types}.")
    return {"training": statistics.mean(row["loss"] for row in rows), "validation": validation_loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, help="in place of each experiment's own length")
    parser.add_argument("--own-products", action="store_true")
    arguments = parser.parse_args()
    shared = Path(os.environ.get("PODTRAIN_SHARED", "../shared"))
    if not arguments.own_products:
        check_products()

    table, gaps = [["workload", "loss", "fp32", "bf16", "difference"]], []
    for name in arguments.workloads:
        file = shared / WORKLOADS[name] / f"{name}.yaml"
        full = losses(file, "fp32", arguments.steps)
        with contextlib.nullcontext() if arguments.own_products else ProductsInFp32():
            half = losses(file, "bf16", arguments.steps)
        for kind in full:
            gaps.append(half[kind] / full[kind] - 1)
            table.append([name, kind, f"{full[kind]:.4f}", f"{half[kind]:.4f}", f"{gaps[-1]:+.2%}"])
    print_columns(table)
    if not all(abs(gap) <= TOLERANCE for gap in gaps):
        sys.exit(f"A loss in bf16 is more than {TOLERANCE:.0%} from that in fp32.")


if __name__ == "__main__":
    main()
