"""`download --merge` of a model that predicts numbers, has a file of label names, or has the user's own tokenizer."""

# ruff: noqa: F811

import json
import shutil

import pytest
import transformers

from tests.support.inference import printed
from tests.support.models.bases import edit_weights
from tests.support.models.language_models import tiny_language_model
from tests.support.models.lora import downloaded, trained
from tests.support.tasks.decoders import decoder, experiment  # noqa: F401
from train_entry import InputError


class OwnTokenizer(transformers.ByT5Tokenizer):
    """No Auto class can load it."""


def test_a_regression_on_a_base_in_bf16_keeps_its_digits(tmp_path, make, messages):
    values, rows = make("regression"), tmp_path / "years.jsonl"
    base = shutil.copytree(values["model"]["pretrained"], tmp_path / "base")
    edit_weights(base, lambda weights: weights.update({name: each.bfloat16() for name, each in weights.items()}))
    rows.write_text("".join(json.dumps({"text": "cat", "year": year}) + "\n" for year in (2019, 2021)))
    values["data"] = {"train": str(rows), "targets": ["year"]}
    trained(values, {"model.pretrained": str(base), "model.lora": {}})

    export = downloaded(tmp_path / "run", tmp_path / "plain", merge=True)
    found, expected = (printed("predict", model, rows)[0]["prediction"] for model in (export, tmp_path / "run"))
    assert found == pytest.approx(expected, abs=0.01)
    downloaded(tmp_path / "run", tmp_path / "rounded", dtype="bf16")
    assert "In bf16, the model's predictions have only two or three digits" in messages.text


def test_another_machine_is_asked_for_the_file_of_label_names(tmp_path, make, monkeypatch):
    values, names = make(), tmp_path / "names.txt"
    names.write_text("cat\ndog\nbird\n")
    trained(values, {"data.label_names": str(names)})
    export, rows = downloaded(tmp_path / "run", tmp_path / "plain", merge=True), values["data"]["val"]
    monkeypatch.setenv("PODTRAIN_CACHE", str(tmp_path / "other-cache"))
    with pytest.raises(InputError, match=r"where names\.txt lies\. Name it with --set data\.label_names=FILE"):
        printed("evaluate", export, rows)
    assert printed("evaluate", export, rows, overrides={"data.label_names": str(names)})[0]["loss"] > 0


def test_a_tokenizer_that_cannot_be_read_for_ollama_costs_only_the_modelfile(tmp_path, experiment, messages):
    base = tiny_language_model(tmp_path / "base", tokenizer=transformers.ByT5Tokenizer())
    keys = {"model.tokenizer_class": f"{__name__}:OwnTokenizer", "train.max_steps": 1}
    trained(experiment([{"text": "the cat runs"}], base), keys)
    export = downloaded(tmp_path / "run", tmp_path / "plain", merge=True)
    assert (export / "model.safetensors").exists() and not (export / "Modelfile").exists()
    assert "The export has no Modelfile" in messages.text
