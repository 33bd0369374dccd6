"""Multiplies large matrices, as the yardstick for the others. It counts operations in place of tokens."""

import sys

import torch


def main(precision: str, steps: int) -> None:
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 1536)
    left, right, product = torch.randn(3, size, size, device=device, dtype=getattr(torch, precision))
    torch.mm(left, right, out=product)[0, 0].item()
    print("start", flush=True)
    for _ in range(steps):
        torch.mm(left, right, out=product)[0, 0].item()
        print("step", 2 * size**3, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
