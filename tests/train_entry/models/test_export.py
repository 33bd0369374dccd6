"""What an export keeps of its base: the generation settings, the limit on length, and the parts for images."""

import json
import os
import stat

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.inference import printed
from tests.support.models.bases import edit_json, vision_model, with_transformers
from tests.support.models.language_models import language_model
from tests.support.models.lora import downloaded, logits_of, trained
from tests.support.processes import podtrain, write_experiment
from tests.support.training import history, train
from train_entry.models.generation.keys import Generation
from train_entry.models.generation.settings import exported_settings, generation_settings

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.95}
BEAMS = {"num_beams": 4, "length_penalty": 2.0}
END_OF_TURN, END_OF_TEXT = 4, 2


def settings_in(folder):
    values = json.loads((folder / "generation_config.json").read_text())
    return {name: value for name, value in values.items() if name != "transformers_version"}


@pytest.fixture
def umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


def modes_in(folder):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("lora", [{}, pytest.param(None, marks=pytest.mark.long)])
def test_every_export_has_the_bases_settings_and_length_and_the_usual_file_modes(make, tmp_path, umask, lora):
    values, base = make("causal_lm"), tmp_path / "decoder"
    # Without do_sample, transformers loads these settings and refuses to save them.
    own = {"temperature": 0.6, "top_p": 0.95, "eos_token_id": END_OF_TEXT, "pad_token_id": 0}
    (base / "generation_config.json").write_text(json.dumps(own))
    edit_json(base / "tokenizer_config.json", model_max_length=8192)
    values["model"] |= {"lora": lora, "generation": None}
    values["train"], values["schedule"] = {"max_steps": 1}, {}
    train(values, {"data.max_length": 16, "validation.examples": 0})

    run = tmp_path / "run"
    merged, of_step = downloaded(run, tmp_path / "merged", merge=True), downloaded(run, tmp_path / "step", step=1)
    for folder in (run / "model", downloaded(run, tmp_path / "best"), merged, of_step):
        assert settings_in(folder) == own | {"eos_token_id": [END_OF_TURN, END_OF_TEXT]}
        assert transformers.AutoTokenizer.from_pretrained(folder).model_max_length == 8192
        assert modes_in(folder) == {(True, 0o750), (False, 0o640)}
    assert modes_in(run) == {(True, 0o750), (False, 0o640)}
    # podtrain itself still cuts where training did.
    assert printed("evaluate", merged)[0]["loss"] == pytest.approx(history(run, "val")[0]["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("own", "keys", "expected"),
    [
        (SAMPLING, {}, SAMPLING),
        (SAMPLING, {"max_new_tokens": 9}, SAMPLING | {"max_new_tokens": 9}),
        (SAMPLING, {"do_sample": True, "temperature": 0.2}, SAMPLING | {"temperature": 0.2}),
        (SAMPLING, {"do_sample": False}, {"do_sample": False}),
        (SAMPLING, {"num_beams": 2}, {"do_sample": False, "num_beams": 2}),
        (BEAMS, {"do_sample": True}, {"do_sample": True}),
        (BEAMS, {"num_beams": 1}, {"num_beams": 1}),
        (BEAMS | {"max_length": 142}, {"max_new_tokens": 9}, BEAMS | {"max_new_tokens": 9}),
        ({"suppress_tokens": [7]}, {"suppress_tokens": []}, {}),
    ],
)
def test_the_experiments_keys_replace_the_bases_and_those_that_contradict_them(own, keys, expected):
    model = language_model("llama")
    model.generation_config = transformers.GenerationConfig(**own, eos_token_id=END_OF_TEXT, pad_token_id=0)
    keys = Generation(**keys)
    found = exported_settings(model, keys, generation_settings(model, keys, [END_OF_TURN]))
    assert found == expected | {"eos_token_id": [END_OF_TURN, END_OF_TEXT], "pad_token_id": 0}


@pytest.mark.parametrize("lora", [{}, pytest.param(None, marks=pytest.mark.long)])
def test_a_model_with_a_vision_part_keeps_its_class_its_names_and_that_part(make, tmp_path, lora):
    values, base, ids = make("causal_lm"), vision_model(tmp_path / "base"), [1, 7, 9, 11]
    (base / "preprocessor_config.json").write_text('{"patch_size": 2}')
    values["model"] |= {"pretrained": str(base), "lora": lora, "dropout": None}
    values["train"], values["schedule"] = {"max_steps": 2}, {}
    expected = logits_of(trained(values).model, ids)

    plain = downloaded(tmp_path / "run", tmp_path / "plain", merge=True)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, plain))
    assert after.keys() == before.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and not any("visual" in name for name in changed)
    assert (plain / "preprocessor_config.json").read_text() == '{"patch_size": 2}'
    models = [with_transformers(plain), transformers.AutoModelForCausalLM.from_pretrained(plain)]
    assert type(models[0]) is transformers.Qwen3_5ForConditionalGeneration
    if lora is not None:
        adapter = tmp_path / "run/model"
        assert not any("visual" in name for name in load_file(adapter / "adapter_model.safetensors"))
        models.append(peft.PeftModel.from_pretrained(with_transformers(base), adapter))
        models.append(peft.AutoPeftModelForCausalLM.from_pretrained(adapter))
    for model in models:
        torch.testing.assert_close(logits_of(model, ids), expected, atol=1e-4, rtol=1e-4)
    predictions = [printed("predict", folder, tmp_path / "val.jsonl") for folder in (tmp_path / "run", plain)]
    assert predictions[0] == predictions[1]


@pytest.mark.long
def test_the_files_of_the_other_verbs_have_the_usual_modes(make, tmp_path, tiny, umask):
    values, run = make("masked_lm"), tmp_path / "out/run"
    values |= {"output": str(run), "logging": {"tensorboard": True}}
    podtrain("run", write_experiment(tmp_path, values), "--procs", 2, "--set", "train.shard=all")
    podtrain("fork", run, "fork", "--weights-only", "--set", "train.epochs=1")
    podtrain("download", run, tmp_path / "out/download", "--step", 9)
    (tmp_path / "masks.txt").write_text("the [MASK] runs\n")
    podtrain("predict", run, "--data", tmp_path / "masks.txt", "--output", tmp_path / "out/filled.jsonl")
    podtrain("preprocess", tmp_path / "train.txt", "--tokenizer", tiny(), "--output", tmp_path / "out/tokens")
    assert modes_in(tmp_path / "out") == {(True, 0o750), (False, 0o640)}
