"""Whole runs of the decoders that need more than plain attention, and the kernels that a run chooses."""

import sys
import types

import pytest
import torch

from tests.promises.test_sharding import assert_follows
from tests.support.inference import printed
from tests.support.models.language_models import byte_tokenizer, language_model, long_rope, tiny_language_model
from tests.support.processes import on_ranks
from tests.support.training import history, train
from train_entry import Trainer, load_experiment
from train_entry.config.loop import Train
from train_entry.distributed.determinism import compute_settings
from train_entry.models.language.linear_attention import keep_examples_apart

ARCHITECTURES = {"gemma3": {}, "gemma4": {}, "gpt_oss": {}, "mistral3": {}, "qwen3_5": {}, "phi3": long_rope(22)}


def experiment(make, folder, architecture):
    values, tokenizer = make("causal_lm", val=3), byte_tokenizer()
    tokenizer.add_special_tokens({"unk_token": "<|endoftext|>"})  # which transformers adds to Qwen's tokenizer
    base = tiny_language_model(folder / "base", architecture, tokenizer, **ARCHITECTURES[architecture])
    values["model"] = {"pretrained": str(base), "generation": {"max_new_tokens": 2}}
    values["train"] = {"max_steps": 3, "batch_size": 6, "micro_batches": 2}
    return values | {"optimizer": {"type": "sgd", "lr": 0.05}}


@pytest.mark.long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_sharded_run_that_recomputes_follows_a_plain_one(make, tmp_path, architecture):
    values = experiment(make, tmp_path, architecture)
    train(values)
    keys = {"train.shard": "all", "train.gradient_checkpointing": "all", "output": str(tmp_path / "sharded")}
    on_ranks(2, train, values, keys)
    assert_follows(tmp_path / "sharded", values["output"])


@pytest.mark.long
def test_compiled_linear_attention_keeps_the_examples_apart(make, tmp_path):
    values = experiment(make, tmp_path, "qwen3_5")
    train(values)
    train(values, {"train.compile": True, "output": str(tmp_path / "compiled")})
    assert_follows(tmp_path / "compiled", values["output"])


@pytest.mark.long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_run_on_the_simulated_gpu_stays_packed_and_follows_one_on_cpu(make, tmp_path, architecture, request):
    values = experiment(make, tmp_path, architecture)
    train(values)
    gpu = request.getfixturevalue("gpu")
    keys = {"train.device": "cuda", "train.precision": "bf16", "output": str(tmp_path / "gpu")}
    trainer = Trainer(load_experiment(values, keys))
    trainer.fit()
    assert trainer.task.adaptations.may_pack and gpu.operators["_flash_attention_backward"] >= 6
    found, expected = ([row["loss"] for row in history(output)] for output in (keys["output"], values["output"]))
    assert found == pytest.approx(expected, rel=0.02)


def test_no_pass_may_take_cudnns_attention_and_the_process_keeps_its_choice(make):
    values, seen = make("causal_lm", val=1), set()
    keys = {
        "train.epochs": 1,
        "train.batch_size": 12,
        "schedule.warmup_steps": 0,
        "train.gradient_checkpointing": "all",
    }

    def record(module, inputs):
        if type(module).__name__ == "LlamaAttention":
            seen.add(torch.backends.cuda.cudnn_sdp_enabled())

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        trainer = Trainer(load_experiment(values, keys))
        for work in (
            trainer.fit,
            lambda: trainer.predict(["a dog"]),
            lambda: printed("evaluate", values["output"]),
            lambda: printed("predict", values["output"], values["data"]["val"]),
        ):
            seen.clear()
            work()
            assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("has_fla", [False, True])
def test_an_exact_run_is_told_that_fla_may_change_its_bits(has_fla, monkeypatch, messages):
    decoder = language_model("qwen3_5_text").get_decoder()
    monkeypatch.setitem(sys.modules, "fla", types.ModuleType("fla") if has_fla else None)
    with compute_settings(Train(exact=True, threads=2), torch.device("cpu")):
        keep_examples_apart(decoder)
        keep_examples_apart(decoder)
    assert messages.text.count("fla chooses its kernels") == has_fla
