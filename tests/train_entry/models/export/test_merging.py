"""`download --merge`: its weights are peft's, in the type that keeps the update, and no table is read whole."""

# ruff: noqa: F811

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import podtrain
from tests.support.models.bases import edit_weights, saved_base, with_peft, with_transformers
from tests.support.models.lora import downloaded, logits_of, trained
from tests.support.models.stock_losses import long_unless
from tests.support.tasks.decoders import decoder, experiment  # noqa: F401
from tests.support.tasks.troubled_task import line_experiment
from tests.support.training import fit
from train_entry import InputError
from train_entry.models import sharded_export
from train_entry.models.export import row_blocks
from train_entry.models.export.stored import StoredTensor

ROWS = [{"prompt": "the cat", "completion": " runs"}, {"prompt": "a dog", "completion": " sleeps in paris"}]
LORA = {"model.lora": {"rank": 2}, "train.max_steps": 2}
IDS = [1, 7, 9, 11]
CASES = {
    "plain": ("llama", {}),
    "dora": ("llama", {"use_dora": True}),
    "rslora": ("llama", {"use_rslora": True}),
    "conv1d": ("gpt2", {}),
    "conv1d-dora": ("gpt2", {"use_dora": True}),
    "split-experts": ("mixtral", {}),
    "fused-experts": ("gpt_oss", {}),
    "experts-and-tower": ("qwen3_5_moe", {}),
    "tables-by-layer": ("gemma4_text", {}),
    "renamed": ("gemma3", {}),
}


def weights_in(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def dtypes_in(folder):
    stated = set(re.findall(r'"dtype": "(\w+)"', (folder / "config.json").read_text()))
    return {str(tensor.dtype).removeprefix("torch.") for tensor in weights_in(folder).values()} | stated


@pytest.mark.parametrize("case", long_unless(CASES, ["dora", "split-experts"]))
def test_a_merge_in_small_blocks_and_several_files_is_pefts(tmp_path, experiment, monkeypatch, case):
    architecture, keys = CASES[case]
    base = saved_base(tmp_path / "base", architecture, torch.float32)
    keys = LORA | {"model.lora": {"rank": 2} | keys, "model.added_tokens": ["zebra"]}
    model, counts, read = trained(experiment(ROWS, base), keys).model, [], StoredTensor._read
    monkeypatch.setattr(row_blocks, "VALUES_IN_A_BLOCK", 100)
    monkeypatch.setattr(sharded_export, "MOST_BYTES_IN_A_FILE", 20_000)
    monkeypatch.setattr(StoredTensor, "_read", lambda *arguments: counts.append(arguments[2]) or read(*arguments))

    folder = downloaded(tmp_path / "run", tmp_path / "plain", merge=True)
    assert 0 < max(counts) < model.get_input_embeddings().weight.numel() / 3
    assert weights_in(folder).keys() == weights_in(base).keys()
    assert len(set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())) > 1
    plain, ids = with_transformers(folder), [*IDS, len(model.get_input_embeddings().weight) - 1]
    torch.testing.assert_close(logits_of(plain, ids), logits_of(model, ids), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(plain.state_dict(), with_peft(tmp_path / "run/model").merge_and_unload().state_dict())


@pytest.mark.parametrize("lora", [{}, None])
def test_the_type_is_the_bases_unless_that_rounds_the_update_away(tmp_path, experiment, messages, lora):
    values, run = experiment(ROWS, base := saved_base(tmp_path / "base")), tmp_path / "run"
    trained(values, LORA | {"model.lora": lora, "output": tmp_path / "usual"})
    assert dtypes_in(downloaded(tmp_path / "usual", tmp_path / "own", merge=True)) == {"bfloat16"}
    assert "The weights are in bf16, which loses" in messages.text

    trained(values, LORA | {"model.lora": lora, "optimizer.lr": 2e-4})
    exact = downloaded(run, tmp_path / "exact", merge=True)
    assert dtypes_in(exact) == {"float32"}
    podtrain.download(run, rounded := tmp_path / "rounded", dtype="bf16")
    assert dtypes_in(rounded) == {"bfloat16"}
    before, after, kept = (
        torch.cat([tensor.flatten().double() for _, tensor in sorted(weights_in(folder).items())])
        for folder in (base, exact, rounded)
    )
    assert torch.equal(kept, after.bfloat16().double())
    lost = 1 - (kept - before) @ (after - before) / (after - before).square().sum()
    assert f"in fp32, because the base's bf16 would round away {lost:.0%} of" in messages.text
    assert f"in bf16, which rounds away {lost:.0%} of the training's update. dtype fp32" in messages.text


def test_fp16_keeps_in_fp32_what_transformers_does_and_refuses_an_overflow(tmp_path, make):
    values = make("seq2seq")
    base = shutil.copytree(values["model"]["pretrained"], tmp_path / "base")
    keys = {"model.pretrained": str(base), "train.epochs": None, "train.max_steps": 1, "schedule": None}
    trained(values, keys | {"model.lora": {}})
    folder = downloaded(tmp_path / "run", tmp_path / "plain", dtype="fp16")
    stock = type(with_transformers(base)).from_pretrained(base, dtype=torch.float16).state_dict()
    assert {name: each.dtype for name, each in weights_in(folder).items()}.items() <= {
        name: each.dtype for name, each in stock.items()
    }.items()
    assert dtypes_in(folder) == {"float16", "float32"}

    edit_weights(base, lambda weights: weights["shared.weight"][-1, 0].fill_(1e5))
    trained(values, keys | {"output": tmp_path / "large"})
    with pytest.raises(InputError, match=r"shared.weight holds 1e\+05, which is too large for fp16"):
        downloaded(tmp_path / "large", tmp_path / "overflow", dtype="fp16")
    assert not (tmp_path / "overflow").exists()


def test_a_new_token_has_the_frozen_bias_that_it_was_trained_with(tmp_path, make):
    """BERT's tied head gives it zero, and other heads the mean."""
    values = make("masked_lm")
    base = shutil.copytree(values["model"]["pretrained"], tmp_path / "base")
    stock = transformers.AutoModelForMaskedLM.from_pretrained(values["model"]["pretrained"])
    stock.cls.predictions.bias.detach().fill_(0.5)
    stock.save_pretrained(base)
    keys = {"model.pretrained": str(base), "model.added_tokens": ["zebra"], "train.epochs": None, "schedule": None}
    model = trained(values, LORA | keys).model
    plain = with_transformers(downloaded(tmp_path / "run", tmp_path / "plain", merge=True))
    torch.testing.assert_close(logits_of(plain, IDS), logits_of(model, IDS), atol=1e-4, rtol=1e-4)


def test_a_step_is_merged_without_the_data_and_leaves_the_random_generator_alone(tmp_path, experiment):
    keys = LORA | {"checkpoint.every_steps": 1, "model.added_tokens": ["zebra"]}
    trained(experiment(ROWS), keys)
    expected = with_peft(downloaded(tmp_path / "run", tmp_path / "adapter", step=1))
    (tmp_path / "rows.jsonl").unlink()
    state = torch.get_rng_state()
    first, last = (downloaded(tmp_path / "run", tmp_path / str(step), merge=True, step=step) for step in (1, "last"))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(with_transformers(first).state_dict(), expected.merge_and_unload().state_dict())
    assert not torch.allclose(*(logits_of(with_transformers(folder), IDS) for folder in (first, last)), atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("lora", [{}, None])
def test_a_step_is_exported_before_the_run_has_a_best_model(tmp_path, experiment, lora):
    values = experiment(ROWS) | {"validation": {"every_steps": 3, "examples": 0}}
    values["model"] |= {"lora": lora}
    with podtrain.Trainer(values, callbacks=[StopAtOnce()]) as trainer, pytest.raises(podtrain.PodtrainError):
        trainer.fit()
    assert not (tmp_path / "run/model").exists()
    plain = with_transformers(downloaded(tmp_path / "run", tmp_path / "plain", merge=True, step="last"))
    torch.testing.assert_close(logits_of(plain, IDS), logits_of(trainer.model, IDS), atol=1e-4, rtol=1e-4)


class StopAtOnce(podtrain.Callback):
    def on_step(self, trainer, *_):
        trainer.request_stop()


@pytest.mark.long
def test_a_run_without_lora_keeps_its_type_once_its_pretrained_model_is_gone(tmp_path, experiment, messages):
    trained(experiment(ROWS, saved_base(tmp_path / "base")))
    shutil.rmtree(tmp_path / "base")
    assert dtypes_in(downloaded(tmp_path / "run", tmp_path / "plain", merge=True)) == {"float32"}
    assert dtypes_in(downloaded(tmp_path / "run", tmp_path / "plain", dtype="bf16")) == {"bfloat16"}
    assert "their update cannot be measured" in messages.text


@pytest.mark.long
def test_a_base_in_pytorchs_own_format_is_merged(tmp_path, experiment):
    base = saved_base(tmp_path / "base")
    torch.save({name: tensor.clone() for name, tensor in weights_in(base).items()}, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    model = trained(experiment(ROWS, base), LORA | {"model.added_tokens": ["zebra"]}).model
    assert dtypes_in(downloaded(tmp_path / "run", tmp_path / "plain", merge=True)) == {"bfloat16"}
    plain = with_transformers(downloaded(tmp_path / "run", tmp_path / "plain", dtype="fp32"))
    torch.testing.assert_close(logits_of(plain, IDS), logits_of(model, IDS), atol=1e-4, rtol=1e-4)


def test_a_type_is_refused_if_it_is_unknown_or_the_model_is_not_of_transformers(tmp_path):
    fit(values := line_experiment(tmp_path))
    with pytest.raises(InputError, match="dtype: expected one of fp32, bf16, fp16, not 'int8'"):
        podtrain.download(values["output"], tmp_path / "plain", dtype="int8")
    with pytest.raises(InputError, match="dtype: it is for transformers models"):
        podtrain.download(values["output"], tmp_path / "plain", dtype="bf16")
    podtrain.download(values["output"], tmp_path / "plain", merge=True)
    assert (tmp_path / "plain/model.safetensors").exists()
