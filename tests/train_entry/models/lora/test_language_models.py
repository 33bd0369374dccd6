"""LoRA on the models that generate: new tokens, the end of a turn, and what the export gives a plain user."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.inference import printed
from tests.support.models.language_models import DECODERS, ENCODER_DECODERS, tiny_language_model
from tests.support.models.lora import downloaded, logits_of, trained
from tests.support.training import first_gradients, history

ANSWERS = {"red": "the <animal> runs", "blue": "<animal> sleeps in paris"}


def experiment(folder, architecture="llama", rows=None, steps=60, **config):
    is_decoder = architecture not in ENCODER_DECODERS
    columns = ("prompt", "completion") if is_decoder else ("source", "target")
    rows = rows or [dict(zip(columns, pair, strict=True)) for pair in ANSWERS.items()]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "name": "tiny",
        "task": "causal_lm" if is_decoder else "seq2seq",
        "output": str(folder / "run"),
        "model": {"pretrained": str(tiny_language_model(folder / "base", architecture, **config)), "lora": {}},
        "data": {"train": str(folder / "train.jsonl")},
        "train": {"max_steps": steps, "batch_size": 2},
        "optimizer": {"lr": 0.02},
    }


def with_peft(folder):
    kind = json.loads((folder / "adapter_config.json").read_text())["task_type"]
    auto = {"CAUSAL_LM": peft.AutoPeftModelForCausalLM, "SEQ_2_SEQ_LM": peft.AutoPeftModelForSeq2SeqLM}[kind]
    return auto.from_pretrained(folder)


def check_exports_give_the_trained_logits(model, tmp_path, tolerance=1e-4):
    ids = [1, len(model.get_input_embeddings().weight) - 1, 7, 9]
    plain = type(model).from_pretrained(downloaded(tmp_path / "run", tmp_path / "plain", merge=True))
    for loaded in (with_peft(tmp_path / "run/model"), plain):
        torch.testing.assert_close(logits_of(loaded, ids), logits_of(model, ids), atol=tolerance, rtol=tolerance)
    return plain


@pytest.mark.parametrize("tied", [True, False])
def test_an_added_token_is_learnt_and_survives_in_the_adapter_and_the_merged_model(tmp_path, tied):
    values = experiment(tmp_path, tie_word_embeddings=tied)
    model = trained(values, {"model.added_tokens": ["<animal>"]}).model
    plain = check_exports_give_the_trained_logits(model, tmp_path)
    assert (plain.lm_head.weight is plain.model.embed_tokens.weight) == tied
    before = load_file(tmp_path / "base/model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(plain.model.embed_tokens.weight[:-1], before)
    for folder in ("run", "plain"):
        rows = printed("predict", tmp_path / folder, tmp_path / "train.jsonl")
        assert [row["prediction"] for row in rows] == list(ANSWERS.values())


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "architecture",
    [
        name if name in ("gpt2", "t5") else pytest.param(name, marks=pytest.mark.long)
        for name in [*DECODERS, *ENCODER_DECODERS]
        if name != "qwen2"  # transformers adds a token of its own to this one's tokenizer
    ],
)
def test_the_exports_of_each_architecture_give_the_trained_logits(tmp_path, architecture, dtype):
    values = experiment(tmp_path, architecture, steps=4)
    model = trained(values, {"model.added_tokens": ["<animal>"], "model.dtype": dtype, "optimizer.lr": 0.005}).model
    assert history(tmp_path / "run")[-1]["loss"] < history(tmp_path / "run")[0]["loss"]
    check_exports_give_the_trained_logits(model, tmp_path, 1e-4 if dtype == "fp32" else 0.2)


def test_a_head_with_weights_of_its_own_keeps_them_though_its_config_says_tied(tmp_path):
    values = experiment(tmp_path, "t5", steps=4)
    weights = load_file(tmp_path / "base/model.safetensors")
    weights["lm_head.weight"] = head = weights["shared.weight"].flip(0)
    save_file(weights, tmp_path / "base/other.safetensors", metadata={"format": "pt"})
    (tmp_path / "base/other.safetensors").replace(tmp_path / "base/model.safetensors")
    model = trained(values, {"model.added_tokens": ["<animal>"]}).model
    plain = type(model).from_pretrained(downloaded(tmp_path / "run", tmp_path / "plain", merge=True))
    assert torch.equal(plain.lm_head.weight[:-1], head)
    ids = [1, len(head), 7]
    torch.testing.assert_close(logits_of(plain, ids), logits_of(model, ids), atol=1e-4, rtol=1e-4)


def test_an_adapter_on_an_untied_head_is_merged(tmp_path):
    values = experiment(tmp_path, steps=4, tie_word_embeddings=False)
    model = trained(values, {"model.lora.targets": ["q_proj", "lm_head"]}).model
    plain = check_exports_give_the_trained_logits(model, tmp_path)
    assert not torch.equal(plain.lm_head.weight, load_file(tmp_path / "base/model.safetensors")["lm_head.weight"])


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_recomputation_behind_frozen_embeddings_leaves_every_gradient_as_it_is(tmp_path, architecture):
    values = experiment(tmp_path, architecture)
    values["model"]["lora"] = {"dropout": 0.1}
    variants = [{"output": tmp_path / str(on), "train.gradient_checkpointing": on} for on in (False, True)]
    plain, recomputed = first_gradients(values, variants)
    for name, gradient in plain.items():
        np.testing.assert_allclose(recomputed[name], gradient, atol=1e-6)
    adapter = load_file(tmp_path / "True/model/adapter_model.safetensors")
    assert {bool(value.any()) for name, value in adapter.items() if "lora_B" in name} == {True}


@pytest.mark.parametrize("tied", [True, False])
def test_a_base_model_tuned_on_chats_stops_by_itself_where_the_answer_ends(tmp_path, tied):
    answers = {"red": "the cat runs", "blue": "a dog"}
    chats = [[{"role": "user", "content": ask}, {"role": "assistant", "content": say}] for ask, say in answers.items()]
    trained(experiment(tmp_path, rows=[{"messages": chat} for chat in chats], tie_word_embeddings=tied))
    folder = downloaded(tmp_path / "run", tmp_path / "plain", merge=True)
    pipeline = transformers.pipeline("text-generation", folder)
    tokenizer, adapted = pipeline.tokenizer, with_peft(tmp_path / "run/model")
    settings = transformers.GenerationConfig.from_pretrained(tmp_path / "run/model")
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
        for output in (pipeline.model.generate(**inputs), adapted.generate(**inputs, generation_config=settings)):
            assert tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]) == chat[1]["content"] + "<|end|>"
        assert pipeline(chat[:1], do_sample=False)[0]["generated_text"] == chat
