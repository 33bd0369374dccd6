"""Under LoRA, the rows of target tokens that the base never learnt train, and no others."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.support.inference import printed
from tests.support.models.bases import edit_weights, with_peft
from tests.support.models.language_models import byte_tokenizer, tiny_language_model
from tests.support.models.lora import logits_of, trained
from train_entry import Trainer, load_experiment
from train_entry.data.token_files.pairs import TokenNotes, TokenWriter
from train_entry.models.text.splitting import vocabulary_digest
from train_entry.storage import Location
from train_entry.tasks.language import untrained_targets
from train_entry.tasks.language.untrained_targets import UntrainedRows

RESERVED = ["<spare>", "<yes>", "<no>", "<stop>", "<other>"]
COLUMNS = {"llama": ("prompt", "completion"), "t5": ("source", "target")}


def write_rows(path, architecture, answers):
    rows = (dict(zip(COLUMNS[architecture], pair, strict=True)) for pair in answers.items())
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def experiment(folder, answers, architecture="llama", **config):
    """The base has the same row for all of `RESERVED`, as pretraining leaves the tokens that it never sees."""
    tokenizer = byte_tokenizer("$A </s>" if architecture == "t5" else "<s> $A", None)
    tokenizer.add_tokens(RESERVED)
    base = tiny_language_model(folder / "base", architecture, tokenizer, **config)

    def make_alike(weights):
        for table in (tensor for tensor in weights.values() if len(tensor) == len(tokenizer)):
            table[-len(RESERVED) :] = table[-1].clone()

    edit_weights(base, make_alike)
    return {
        "name": "tiny",
        "task": "causal_lm" if architecture == "llama" else "seq2seq",
        "output": str(folder / "run"),
        "model": {"pretrained": str(base), "lora": {}, "generation": {"max_new_tokens": 6}},
        "data": {"train": write_rows(folder / "train.jsonl", architecture, answers)},
        "train": {"max_steps": 80, "batch_size": 2},
        "optimizer": {"lr": 0.01},
    }


def trained_tokens(run):
    tables = json.loads((run / "model/adapter_config.json").read_text())["trainable_token_indices"] or {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    return {name: tokenizer.convert_ids_to_tokens(ids) for name, ids in tables.items()}


def test_a_model_learns_to_write_such_tokens_and_to_stop_on_one(tmp_path):
    answers = {"red <other>": "<yes>", "blue": "<no>"}
    trained(experiment(tmp_path, answers), {"model.tokenizer_params.eos_token": "<stop>"})
    rows = printed("predict", tmp_path / "run", tmp_path / "train.jsonl")
    assert [(row["prediction"], row["finish_reason"]) for row in rows] == [("<yes>", "stop"), ("<no>", "stop")]
    assert trained_tokens(tmp_path / "run") == dict.fromkeys(("lm_head", "model.embed_tokens"), RESERVED[1:4])


@pytest.mark.long
@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_a_tied_head_learns_them_too(tmp_path, architecture):
    answers = dict.fromkeys(("red", "blue"), "<no><yes>")
    trained(experiment(tmp_path, answers, architecture, tie_word_embeddings=True), {"train.max_steps": 150})
    rows = printed("predict", tmp_path / "run", tmp_path / "train.jsonl")
    assert [row["prediction"] for row in rows] == ["<no><yes>"] * 2


def test_targets_that_the_base_knows_train_no_row(tmp_path):
    trained(experiment(tmp_path, {"red <other>": " cat"}), {"train.max_steps": 1})
    assert trained_tokens(tmp_path / "run") == {}


@pytest.fixture
def walks(monkeypatch):
    """Has an item for each walk through the training data."""
    walk, seen = untrained_targets._target_ids, []
    monkeypatch.setattr(untrained_targets, "_target_ids", lambda *given: seen.append(1) or walk(*given))
    return seen


def test_the_same_data_is_walked_once(tmp_path, walks):
    values = experiment(tmp_path, {"red": "<no>"})
    keys = {"train.max_steps": 1, "data.cache": tmp_path / "cache"}
    for run, answer, count in [("first", "<no>", 1), ("same", "<no>", 1), ("other", "<yes>", 2)]:
        write_rows(tmp_path / "train.jsonl", "llama", {"red": answer})
        trained(values, keys | {"output": tmp_path / run})
        assert (trained_tokens(tmp_path / run)["lm_head"], len(walks)) == ([answer], count)


def test_so_are_the_same_token_files(tmp_path, walks):
    values = experiment(tmp_path, {})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    (tmp_path / "scratch").mkdir()
    writer = TokenWriter(tmp_path / "scratch", len(tokenizer))
    writer.add(np.array([10, tokenizer.convert_tokens_to_ids("<no>")] * 4), np.array([2] * 4))
    notes = TokenNotes(vocabulary=vocabulary_digest(tokenizer), documents=4, sequences=4, tokens=8)
    writer.commit(Location(str(tmp_path / "corpus")), notes)
    values["data"] = {"train": str(tmp_path / "corpus"), "val_fraction": 0.25, "cache": str(tmp_path / "cache")}
    for run in ("first", "same"):
        trained(values, {"train.max_steps": 1, "output": tmp_path / run})
        assert (trained_tokens(tmp_path / run)["lm_head"], len(walks)) == (["<no>"], 1)


def test_the_data_is_not_walked_for_a_base_without_such_rows(tmp_path, walks):
    values = experiment(tmp_path, {"red": " cat"})
    edit_weights(tmp_path / "base", lambda weights: weights["lm_head.weight"].normal_(generator=torch.manual_seed(0)))
    trained(values, {"train.max_steps": 1})
    assert (trained_tokens(tmp_path / "run"), walks) == ({}, [])


def test_training_on_from_an_adapter_keeps_its_rows_and_adds_those_of_the_new_data(tmp_path):
    values, ids = experiment(tmp_path, {"red": "<no>"}), list(range(335, 345))
    values["train"]["max_steps"] = 2
    before = logits_of(trained(values).model, ids)
    again = {"output": tmp_path / "again", "train.init_from": tmp_path / "run", "model.added_tokens": ["<new>"]}
    again["data.train"] = write_rows(tmp_path / "more.jsonl", "llama", {"blue": "<yes>"})
    with Trainer(load_experiment(values, again)) as trainer:
        torch.testing.assert_close(logits_of(trainer.model, ids)[..., :-1], before)
        trainer.fit()
    assert trained_tokens(tmp_path / "again")["lm_head"] == ["<yes>", "<no>", "<new>"]
    torch.testing.assert_close(logits_of(with_peft(tmp_path / "again/model"), ids), logits_of(trainer.model, ids))


@pytest.mark.long
@pytest.mark.parametrize(("suffix", "expected"), [("", ["<|im_end|>"]), ("-Instruct", [])])
def test_smollm2_has_learnt_the_end_of_a_turn_only_once_it_is_tuned_on_chats(suffix, expected):
    name = f"HuggingFaceTB/SmolLM2-135M{suffix}"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = set(tokenizer("Three apples cost $4.50, so one is 4.5 / 3.\n<|im_end|><|endoftext|>").input_ids)
    assert tokenizer.convert_ids_to_tokens(UntrainedRows(model.lm_head.weight, tokenizer).among(ids)) == expected


def test_a_run_that_trains_on_from_an_adapter_with_added_tokens_can_be_overwritten(tmp_path):
    values = experiment(tmp_path, {"red": "<new>"})
    values["train"]["max_steps"], values["model"]["added_tokens"] = 1, ["<new>"]
    trained(values)
    again = {"output": tmp_path / "again", "train.init_from": tmp_path / "run"}
    expected = logits_of(trained(values, again).model, [1, 7, 9])
    with Trainer(load_experiment(values, again), overwrite=True) as trainer:
        trainer.fit()
    assert torch.equal(logits_of(trainer.model, [1, 7, 9]), expected)
