"""With filler rows, oneDNN and attention by blocks, each family still gives the stock model's loss and gradients."""

import pytest

from tests.train_entry.models.language.test_logprobs import ALL_PACKED, check_equals_stock, long_unless, model_of
from train_entry.models.language.encoder_decoder import PACKED_ENCODER_DECODERS

FAMILIES = [*ALL_PACKED, *PACKED_ENCODER_DECODERS, "opt", "marian"]
IN_CI = ["llama", "qwen2", "qwen3", "gemma3_text", "gpt2", "qwen3_5_text", "t5", "bart"]


@pytest.mark.parametrize("architecture", long_unless(FAMILIES, IN_CI))
def test_all_weights(architecture, all_through_onednn):
    check_equals_stock(model_of(architecture), common=3)


@pytest.mark.parametrize("architecture", long_unless(["llama", "gemma2", "gpt2", "t5"], ["llama"]))
def test_an_adapter_with_recomputation(architecture, all_through_onednn):
    check_equals_stock(model_of(architecture, {"target_modules": "all-linear"}), common=3, recompute=True)
