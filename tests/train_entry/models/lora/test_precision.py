"""LoRA on a bf16 base: nothing that trains is rounded in silence, and recomputation and sharding change no bit."""

# ruff: noqa: F811

import pytest
import torch

from tests.support.gpu import simulated_gpu
from tests.support.models.architectures import ARCHITECTURES, save_model
from tests.support.models.bases import vision_model, with_transformers
from tests.support.models.language_models import tiny_language_model
from tests.support.models.lora import downloaded, trained, with_lora
from tests.support.processes import on_ranks
from tests.support.tasks.decoders import decoder, experiment  # noqa: F401
from tests.support.training import history, last_checkpoint, train

ROWS = [{"prompt": "the cat", "completion": " runs"}, {"prompt": "a dog", "completion": " sleeps in paris"}]
KEYS = {"model.lora": {"rank": 2, "dropout": 0.1}, "train.precision": "bf16", "train.max_steps": 2, "data.val": None}


def test_a_model_that_was_trained_in_bf16_is_merged_in_the_type_that_its_base_is_stored_in(tmp_path, experiment):
    values = experiment(ROWS, vision_model(tmp_path / "base"))
    model = trained(values, KEYS | {"model.added_tokens": ["zebra"]}).model
    kinds = {(weight.requires_grad, weight.dtype) for weight in model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    plain = with_transformers(downloaded(tmp_path / "run", tmp_path / "plain", merge=True))
    assert {weight.dtype for weight in plain.parameters()} == {torch.float32}
    assert "bfloat16" not in (tmp_path / "plain/config.json").read_text()


@pytest.mark.long
@pytest.mark.parametrize(
    ("architecture", "keys"),
    [("llama", {}), ("llama", {"model.dtype": "fp32"}), ("mixtral", {}), ("mixtral", {"model.lora": None})],
)
def test_an_exact_bf16_run_has_the_same_bits_when_it_is_recomputed_and_sharded(
    tmp_path, experiment, architecture, keys
):
    values = experiment(ROWS, tiny_language_model(tmp_path / "base", architecture))
    keys = KEYS | {"train.exact": True, "train.micro_batches": 2} | keys
    train(values, keys)
    on_ranks(
        2,
        train,
        values,
        keys | {"output": tmp_path / "other", "train.shard": "all", "train.gradient_checkpointing": "all"},
    )
    assert last_checkpoint(tmp_path / "other") == last_checkpoint(tmp_path / "run")


@pytest.mark.long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_encoder_follows_fp32_with_the_defaults_of_a_gpu(make, tmp_path, architecture):
    values = with_lora(make(), pretrained=str(save_model(tmp_path / "base", architecture)), dropout=0.0)
    keys = {"train.epochs": None, "train.max_steps": 2, "schedule": None, "optimizer.lr": 1e-4}
    trained(values, keys | {"output": tmp_path / "fp32", "train.device": "cpu"})
    with simulated_gpu(count=1):
        trainer = trained(values, keys | {"train.device": "cuda"})
    assert trainer.task.context.precision == "bf16"
    found, expected = ([row["loss"] for row in history(tmp_path / name)] for name in ("run", "fp32"))
    assert found == pytest.approx(expected, rel=0.05)
