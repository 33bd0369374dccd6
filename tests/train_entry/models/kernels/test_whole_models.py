"""With filler rows, oneDNN and attention by blocks, each family still gives the stock model's loss and gradients."""

import json
import random

import pytest

from tests.support.models.language_models import tiny_language_model
from tests.support.models.stock_losses import ALL_PACKED, check_equals_stock, long_unless, model_of
from tests.support.models.tiny import WORDS
from tests.support.processes import on_ranks
from tests.support.training import outcome_of, stop_at, train
from train_entry.models.language.encoder_decoder import PACKED_ENCODER_DECODERS

FAMILIES = [*ALL_PACKED, *PACKED_ENCODER_DECODERS, "opt", "marian"]
IN_CI = ["llama", "qwen2", "qwen3", "gemma3_text", "gpt2", "qwen3_5_text", "t5", "bart"]


@pytest.mark.parametrize("architecture", long_unless(FAMILIES, IN_CI))
def test_all_weights(architecture, all_through_onednn):
    check_equals_stock(model_of(architecture), common=3)


@pytest.mark.parametrize("architecture", long_unless(["llama", "gemma2", "gpt2", "t5"], ["llama"]))
def test_an_adapter_with_recomputation(architecture, all_through_onednn):
    check_equals_stock(model_of(architecture, {"target_modules": "all-linear"}), common=3, recompute=True)


WIDE = {
    "llama": {"hidden_size": 320, "intermediate_size": 384, "head_dim": 80},
    "t5": {"d_model": 320, "d_ff": 384, "d_kv": 160},
}


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("architecture", "lora"), [("llama", None), ("llama", {"rank": 8}), ("t5", None)])
def test_a_model_wide_enough_for_onednn_has_the_same_bits_resumed_resized_and_sharded(
    architecture, lora, precision, tmp_path
):
    draw = random.Random(0)
    rows = [{key: " ".join(draw.choices(WORDS, k=draw.randint(20, 60))) for key in ("a", "b")} for _ in range(32)]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    columns = {"source": "a", "target": "b"} if architecture == "t5" else {"prompt": "a", "completion": "b"}
    base = tiny_language_model(tmp_path / "base", architecture, **WIDE[architecture])
    values = {
        "name": "wide",
        "task": "seq2seq" if architecture == "t5" else "causal_lm",
        "model": {"pretrained": str(base), "lora": lora},
        "data": {"train": str(data), **columns},
        "train": {"max_steps": 3, "batch_size": 8, "micro_batches": 2, "exact": True, "precision": precision},
    }
    train(values, {"output": tmp_path / "whole"})
    assert json.loads((tmp_path / "whole/model/podtrain.json").read_text()).get("fast_path", True)

    on_ranks(2, stop_at, values, 1, {"output": str(tmp_path / "resized")})
    train(values, {"output": tmp_path / "resized"})
    assert outcome_of(tmp_path / "resized") == outcome_of(tmp_path / "whole")
    if architecture == "llama":
        on_ranks(2, train, values, {"output": str(tmp_path / "sharded"), "train.shard": "all"})
        assert outcome_of(tmp_path / "sharded") == outcome_of(tmp_path / "whole")
