"""The export of a sharded model, against that of an unsharded one and against transformers."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.models.architectures import ARCHITECTURES, save_model
from tests.support.models.language_models import DECODERS, ENCODER_DECODERS, tiny_language_model
from tests.support.processes import on_ranks, podtrain
from tests.support.training import history, train
from train_entry.models import sharded_export

ALL = {"train.shard": "all"}
LANGUAGE_MODELS = [*DECODERS, *ENCODER_DECODERS, "mixtral", "qwen3_moe", "opt", "lfm2", "falcon_h1"]


def short(values):
    values["model"]["dropout"] = 0.0
    return values | {"train": {"max_steps": 2, "micro_batches": 3}, "schedule": {}, "optimizer": {"type": "sgd"}}


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(name, marks=() if name == "t5" else pytest.mark.long)
        for name in dict.fromkeys([*LANGUAGE_MODELS, *ARCHITECTURES])
    ],
)
def test_each_architecture_trains_and_is_exported_as_it_is_unsharded(make, tmp_path, architecture):
    if architecture in LANGUAGE_MODELS:
        values = short(make("seq2seq" if architecture in ENCODER_DECODERS else "causal_lm"))
        values["model"]["pretrained"] = str(tiny_language_model(tmp_path / "base", architecture, vocab_size=350))
    else:
        values = short(make("classification"))
        values["model"]["pretrained"] = str(save_model(tmp_path / "base", architecture))
    train(values)
    on_ranks(2, train, values, ALL | {"output": str(tmp_path / "sharded")})

    found, expected = ([row["loss"] for row in history(tmp_path / name)] for name in ("sharded", "run"))
    assert found == pytest.approx(expected, abs=1e-4)
    ours, theirs = tmp_path / "sharded/model", tmp_path / "run/model"
    assert {file.name for file in ours.iterdir()} == {file.name for file in theirs.iterdir()}
    assert (ours / "config.json").read_text() == (theirs / "config.json").read_text()
    torch.testing.assert_close(load_file(ours / "model.safetensors"), load_file(theirs / "model.safetensors"))


def train_with_small_files(values):
    sharded_export.MOST_BYTES_IN_A_FILE = 30_000
    train(values, ALL)


@pytest.mark.long
def test_a_large_model_is_exported_in_several_files_which_leave_no_stale_one_behind(make, tmp_path):
    values = short(make("causal_lm"))
    values["model"] = {"config": {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2}} | {
        "tokenizer": values["model"]["pretrained"],
        "generation": values["model"]["generation"],
        "dropout": 0.0,
    }
    train(values, {"output": tmp_path / "whole"})
    on_ranks(2, train_with_small_files, values)

    for run, is_in_parts in (("whole", False), ("run", True), ("whole", False), ("run", True)):
        podtrain("download", tmp_path / run, tmp_path / "download")
        names = {file.name for file in (tmp_path / "download").glob("model*")}
        assert names == {file.name for file in (tmp_path / run / "model").glob("model*")}
        assert ("model.safetensors.index.json" in names) == is_in_parts == (len(names) > 2)
    found, expected = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("download", "whole/model")
    )
    torch.testing.assert_close(found.state_dict(), expected.state_dict())

    train(values, {"train.max_steps": 8, "optimizer.type": "sgd"})
    assert [file.name for file in (tmp_path / "run/model").glob("model*")] == ["model.safetensors"]
