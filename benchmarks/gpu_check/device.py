"""Chooses the device that a step runs on."""

import torch


def announce_device() -> str:
    """Returns "cuda" or "cpu", and prints which, so that no step's output is taken for a GPU's by mistake."""
    if torch.cuda.is_available():
        print(f"On the GPU: {torch.cuda.get_device_name()}.")
        return "cuda"
    print("NO GPU: this step runs at a tiny size on CPU, and proves nothing about the GPU path.")
    return "cpu"
