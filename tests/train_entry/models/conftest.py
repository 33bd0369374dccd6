"""The fixture that sends a tiny model's products where a real model's go on AMD."""

import contextlib

import pytest
import torch

from train_entry.models.kernels import causal_attention, onednn


@pytest.fixture
def all_through_onednn(monkeypatch):
    """On any x86 CPU, every product in fp32 is padded, and every weight can be packed."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("torch has no oneDNN here")
    if torch.float32 not in (types := onednn.onednn_types()):  # with AMX, torch's switch would round to bf16
        monkeypatch.setattr(onednn, "_fp32_through_onednn", contextlib.nullcontext)
    monkeypatch.setattr(onednn, "onednn_types", lambda: types | {torch.float32})
    monkeypatch.setattr(onednn, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(onednn, "_FEWEST_FILLED_ROWS", 1)
    monkeypatch.setattr(causal_attention, "_BLOCK", 2)
