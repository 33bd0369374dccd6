"""Adapters that peft saved, with none of podtrain's files, train on and are used as podtrain's own are."""

import copy
import json
import os
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from launcher.actions.checking.previewing import describe_data
from launcher.actions.submitting.uploads import plan_upload, with_local_base, with_uploads
from tests.support.inference import printed
from tests.support.models.bases import edit_json, edit_weights, vision_model
from tests.support.models.language_models import byte_tokenizer, tiny_language_model
from tests.support.models.lora import downloaded, logits_of
from tests.support.processes import on_ranks, write_experiment
from tests.support.training import fit, history, last_checkpoint, stop_at, tensors_in, train, weights_file
from tests.train_entry.models.lora.test_variants import train_each
from train_entry import InputError, Trainer, load_experiment
from train_entry.runs.starting.identity import identify
from train_entry.storage import Location

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
long = pytest.mark.long
IDS = [1, 7, 9, 11, 30, 8, 12]
QV = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]}
TIED = {"tie_word_embeddings": True}


def base_model(folder, architecture="llama", **config):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"unk_token": "<|endoftext|>"})  # which transformers adds to Qwen's tokenizer
    return tiny_language_model(folder / "base", architecture, tokenizer, **config)


def loaded(base, rows=None, auto=transformers.AutoModelForCausalLM, **options):
    model = auto.from_pretrained(base, **options)
    if rows:
        model.resize_token_embeddings(len(model.get_input_embeddings().weight) + rows)
    return model


def saved_by_peft(model, config, folder):
    """Saves an adapter whose weights have all moved. Returns its `PeftModel`."""
    wrapper = peft.get_peft_model(model, copy.deepcopy(config))
    for weight in wrapper.parameters():
        if weight.requires_grad:
            weight.detach().add_(torch.randn_like(weight), alpha=0.05)
    wrapper.save_pretrained(folder)
    return wrapper


def continuing(make, adapter, task="causal_lm"):
    values = make(task, val=2)
    train_keys = {"max_steps": 2, "batch_size": 4, "init_from": str(adapter)}
    return values | {"model": {"lora": {}}, "train": train_keys, "schedule": {}, "validation": {"examples": 0}}


def check_trains_on(values, expected, reloaded=None):
    """Holds the first logits to peft's, and those after training to what peft makes of the run's adapter."""
    with Trainer(load_experiment(values, {"data.val": None})) as trainer:
        torch.testing.assert_close(logits_of(trainer.model, IDS), logits_of(expected, IDS), atol=1e-4, rtol=1e-4)
        trainer.fit()
    after = logits_of(trainer.model, IDS)
    assert trainer.task.adaptations.may_pack and not torch.allclose(after, logits_of(expected, IDS), atol=1e-3)
    if reloaded:
        again = peft.PeftModel.from_pretrained(reloaded, f"{values['output']}/model")
        torch.testing.assert_close(logits_of(again, IDS), after, atol=1e-4, rtol=1e-4)
    return trainer


def lora(**keys):
    return peft.LoraConfig(task_type="CAUSAL_LM", **QV | keys)


PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 3}}
TABLES = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "patterns, biases, DoRA, resized": (lora(**PATTERNS, bias="all", use_dora=True), {"attention_bias": True}, 3),
    "some layers, rsLoRA": (lora(layers_to_transform=[1], use_rslora=True, lora_dropout=0.1), {}, 0),
    "whole tables": (lora(modules_to_save=[*TABLES, "norm"]), {}, 3),
    "whole tied tables": (lora(modules_to_save=TABLES), TIED, 3),
    "tables that stay tied": (lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True), TIED, 0),
    "a whole head": (lora(modules_to_save=["lm_head"]), TIED, 0),
    "LoRA on the tables": (lora(target_modules=["q_proj", *TABLES]), {}, 3),
    "a smaller vocabulary": (lora(), TIED | {"vocab_size": 512}, -8),
    "tokens' rows": (lora(trainable_token_indices=[9, 7]), {}, 0),
    "tied tokens' rows": (lora(trainable_token_indices={"embed_tokens": [9, 7]}), TIED, 2),
    "a bias in B": (lora(lora_bias=True, bias="lora_only"), {"attention_bias": True}, 0),
    "PiSSA": (lora(init_lora_weights="pissa"), {}, 0),
    "OLoRA": (lora(init_lora_weights="olora"), {}, 0),
    "experts and routers": (lora(target_modules="all-linear"), {"architecture": "qwen3_moe"}, 0),
    "some experts": (lora(target_parameters=["1.mlp.experts.down_proj"]), {"architecture": "gpt_oss"}, 0),
    "IA3": (peft.IA3Config(task_type="CAUSAL_LM"), {}, 0),
    "LoHa": (peft.LoHaConfig(target_modules=["q_proj", "up_proj"]), {"hidden_size": 256}, 0),
    "LoKr": (peft.LoKrConfig(target_modules=["q_proj", "up_proj"]), {}, 0),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=long if index else ()) for index, name in enumerate(ADAPTERS)]
)
def test_training_starts_from_pefts_logits_and_gives_an_adapter_that_peft_loads(make, tmp_path, name):
    config, sizes, rows = ADAPTERS[name]
    base = base_model(tmp_path, **sizes)
    expected = saved_by_peft(loaded(base, rows), config, tmp_path / "adapter")
    values = continuing(make, tmp_path / "adapter")
    trainer = check_trains_on(values, expected, loaded(base, rows))
    run = printed("evaluate", tmp_path / "run", values["data"]["val"])[0]["loss"]
    assert run == pytest.approx(trainer.evaluate(values["data"]["val"])["loss"], rel=1e-5)


@long
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_run_merges_to_the_logits_that_it_trained(make, tmp_path, name):
    config, sizes, rows = ADAPTERS[name]
    expected = saved_by_peft(loaded(base_model(tmp_path, **sizes), rows), config, tmp_path / "adapter")
    model = check_trains_on(continuing(make, tmp_path / "adapter"), expected).model
    merged = loaded(downloaded(tmp_path / "run", tmp_path / "plain", merge=True), dtype=torch.float32)
    torch.testing.assert_close(logits_of(merged, IDS), logits_of(model, IDS), atol=1e-3, rtol=1e-3)


@long
def test_an_adapter_for_each_expert_as_transformers_4_had_them_trains_on(make, tmp_path):
    base, folder = base_model(tmp_path, "qwen3_moe"), tmp_path / "adapter"
    lora(target_modules=["gate_proj", "up_proj", "down_proj"], base_model_name_or_path=str(base)).save_pretrained(
        folder
    )
    factors = {}

    def add_updates(weights):
        for name, weight in weights.items():
            if ".experts." in name:
                a, b = 0.1 * torch.randn(4, weight.shape[1]), 0.1 * torch.randn(len(weight), 4)
                stem = f"base_model.model.{name.removesuffix('.weight')}"
                factors.update({f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b})
                weight += 12 / 4 * b @ a

    edit_weights(summed := shutil.copytree(base, tmp_path / "summed"), add_updates)
    save_file(factors, folder / "adapter_model.safetensors")
    check_trains_on(continuing(make, folder), loaded(summed), loaded(base))


@long
@pytest.mark.parametrize("is_text_only", [True, False])
def test_an_adapter_of_a_model_with_a_tower_trains_its_text_part(make, tmp_path, is_text_only):
    base = vision_model(tmp_path / "base")
    auto = transformers.AutoModelForCausalLM if is_text_only else transformers.AutoModelForImageTextToText
    config = lora(target_modules="all-linear", alpha_pattern={"model.layers.0.mlp.up_proj": 2} if is_text_only else {})
    expected = saved_by_peft(loaded(base, auto=auto), config, tmp_path / "adapter")
    values = continuing(make, tmp_path / "adapter") | {"model": {"lora": {"targets": "all-linear"}}}
    check_trains_on(values, expected, loaded(base, auto=transformers.AutoModelForImageTextToText))
    before, after = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "run/model"))
    in_tower = [name for name in before if "visual" in name]
    assert bool(in_tower) != is_text_only and all(torch.equal(before[name], after[name]) for name in in_tower)


@long
def test_an_adapter_with_the_names_that_gemma_3_had_in_transformers_4_trains_on(make, tmp_path):
    base, file = base_model(tmp_path, "gemma3"), tmp_path / "adapter/adapter_model.safetensors"
    expected = saved_by_peft(loaded(base), lora(), file.parent)
    renames = {"model.language_model": "language_model.model", "model.vision_tower": "vision_tower.vision_model"}
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    for new, old in renames.items():
        weights = {name.replace(f".model.{new}.", f".model.{old}."): each for name, each in weights.items()}
    assert not weights.keys() & load_file(file).keys()
    save_file(weights, file)
    check_trains_on(continuing(make, file.parent), expected, loaded(base))


@long
@pytest.mark.parametrize("architecture", ["t5", "bart"])
def test_an_encoder_decoders_adapter_trains_on(make, tmp_path, architecture):
    base, auto = tiny_language_model(tmp_path / "base", architecture), transformers.AutoModelForSeq2SeqLM
    expected = saved_by_peft(loaded(base, 2, auto), peft.LoraConfig(task_type="SEQ_2_SEQ_LM"), tmp_path / "adapter")
    check_trains_on(continuing(make, tmp_path / "adapter", "seq2seq"), expected, loaded(base, 2, auto))


@long
def test_axolotls_folder_with_a_config_a_tokenizer_and_pickled_weights_trains_on(make, tmp_path):
    base, folder = base_model(tmp_path), tmp_path / "adapter"
    expected = saved_by_peft(loaded(base, 1), lora(modules_to_save=TABLES), folder)
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    expected.config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True})
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/gone/base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["london sings"])
    tokenizer.save_pretrained(folder)

    values = continuing(make, folder)
    with pytest.raises(
        InputError, match=r"trained on /gone/base, which is not here. Name the base in model.pretrained"
    ):
        train(values)
    values["model"]["pretrained"] = str(base)
    describe_data(load_experiment(values))
    assert "london sings" in check_trains_on(values, expected).task.tokenizer.get_vocab()
    with pytest.raises(InputError, match=r"model.added_tokens: .* cannot learn further tokens"):
        train(values, {"model.added_tokens": ["zz"], "output": tmp_path / "refused"})


@long
def test_such_a_run_resumes_in_bf16_with_further_tokens_unless_its_base_has_changed(make, tmp_path):
    base = base_model(tmp_path, attention_bias=True)
    saved_by_peft(loaded(base, 2), lora(bias="all"), tmp_path / "adapter")
    values = continuing(make, tmp_path / "adapter")
    values["model"]["added_tokens"], values["train"]["precision"] = ["red cat", "a dog", "in paris"], "bf16"
    train(values, {"output": tmp_path / "unbroken"})
    stop_at(values, 1)
    train(values)
    assert last_checkpoint(tmp_path / "run") == last_checkpoint(tmp_path / "unbroken")
    best = min(row["loss"] for row in history(tmp_path / "run", "val"))
    assert printed("evaluate", tmp_path / "run")[0]["loss"] == pytest.approx(best, rel=1e-5)
    edit_weights(base, lambda weights: weights["model.norm.weight"].mul_(2))
    with pytest.raises(InputError, match=r"the content of model\.pretrained has changed"):
        train(values, {"train.max_steps": 3})


def test_a_classifiers_adapter_predicts_teaches_and_trains_on(make, tmp_path, tiny):
    folder, labels = tmp_path / "adapter", dict(enumerate(["dog", "cat", "bird"]))
    model = loaded(tiny(), auto=transformers.AutoModelForSequenceClassification, id2label=labels)
    expected = saved_by_peft(model, peft.LoraConfig(task_type="SEQ_CLS"), folder)
    values = continuing(make, folder, "classification")
    with pytest.raises(InputError, match=r"its labels are LABEL_0, .* Put a config.json with its id2label beside"):
        train(values)
    model.config.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    for row in printed("predict", write_experiment(tmp_path, make()), tmp_path / "val.csv", model=folder):
        probability, label = logits_of(expected, tokenizer(row["text"]).input_ids)[0].softmax(0).max(0)
        assert (row["prediction"], row["probability"]) == (
            labels[int(label)],
            pytest.approx(float(probability), abs=1e-4),
        )
    check_trains_on(values, expected)

    expected.merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    for teacher in ("adapter", "merged"):
        keys = {"train.epochs": 1, "train.batch_size": 22, "schedule": None, "data.val": None}
        fit(make(), keys | {"distill.teacher": tmp_path / teacher, "output": tmp_path / f"of-{teacher}"})
    assert history(tmp_path / "of-adapter")[0]["loss"] == pytest.approx(
        history(tmp_path / "of-merged")[0]["loss"], rel=1e-4
    )


def test_a_teacher_is_another_one_once_its_base_has_changed(make, tmp_path, tiny):
    base = shutil.copytree(tiny(), tmp_path / "base")
    model = loaded(base, auto=transformers.AutoModelForSequenceClassification, num_labels=3)
    saved_by_peft(model, peft.LoraConfig(task_type="SEQ_CLS"), tmp_path / "adapter")
    experiment = load_experiment(make(), {"distill.teacher": tmp_path / "adapter"})
    before = identify(experiment, {}).identity["distill.teacher"]
    assert identify(experiment, {}).identity["distill.teacher"] == before
    edit_weights(base, lambda weights: next(iter(weights.values())).add_(1))
    assert identify(experiment, {}).identity["distill.teacher"] != before


@long
def test_a_pod_trains_on_from_what_submit_uploads_as_the_same_run(make, tmp_path):
    expected = saved_by_peft(loaded(base := base_model(tmp_path)), lora(), tmp_path / "adapter")
    here = load_experiment(continuing(make, tmp_path / "adapter"))
    named, identity = with_local_base(here), identify(here, {}).identity
    uploads = [plan_upload(each, Location(str(tmp_path / "store"))) for each in named.inputs()]
    for upload in uploads:
        upload.execute()
    shutil.rmtree(base)
    values = with_uploads(named, uploads).to_dict()
    assert identify(load_experiment(values), {}).identity == identity
    check_trains_on(values, expected)


@long
def test_sharded_runs_have_the_bits_of_plain_ones(make, tmp_path):
    runs = []
    for name in ("patterns, biases, DoRA, resized", "whole tied tables", "a smaller vocabulary", "PiSSA", "LoKr"):
        (config, sizes, rows), folder = ADAPTERS[name], tmp_path / str(len(runs))
        saved_by_peft(loaded(base_model(folder, **sizes), rows), config, folder / "adapter")
        keys = {"train.exact": True, "train.micro_batches": 2, "output": folder / "one"}
        train(values := continuing(make, folder / "adapter"), keys)
        runs.append((values, keys | {"train.shard": "all", "output": folder / "two"}))
    on_ranks(2, train_each, runs)
    for _, keys in runs:
        one, two = keys["output"].with_name("one"), keys["output"]
        assert last_checkpoint(two) == last_checkpoint(one)
        assert tensors_in(weights_file(two).read()) == tensors_in(weights_file(one).read())


@long
@pytest.mark.parametrize("name", ["patterns, biases, DoRA, resized", "a smaller vocabulary", "IA3", "PiSSA"])
def test_an_adapter_trains_on_with_its_base_in_4_bits(make, tmp_path, name):
    config, sizes, rows = ADAPTERS[name]
    saved_by_peft(loaded(base_model(tmp_path, **sizes), rows), config, tmp_path / "adapter")
    train(values := continuing(make, tmp_path / "adapter"), {"output": tmp_path / "plain"})
    values["model"]["dtype"] = "nf4"
    if name == "PiSSA":
        with pytest.raises(InputError, match="changes the weights of its base, which cannot be in 4 bits"):
            train(values)
        return
    train(values)
    found, expected = (history(tmp_path / each)[0]["loss"] for each in ("run", "plain"))
    assert found != expected and found == pytest.approx(expected, rel=0.05)
    assert printed("evaluate", tmp_path / "run")[0]["loss"] == pytest.approx(
        history(tmp_path / "run", "val")[-1]["loss"]
    )


class RunsCode:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_keys_that_conflict_and_adapters_that_cannot_train_are_refused_by_validate(make, tmp_path):
    saved_by_peft(loaded(base_model(tmp_path)), lora(), folder := tmp_path / "adapter")
    values, file = continuing(make, folder), folder / "adapter_config.json"
    agreeing = {"rank": 4, "alpha": 12, "targets": ["v_proj", "q_proj"], "use_dora": False}
    describe_data(load_experiment(values, {"model.lora": agreeing}))
    original = json.loads(file.read_text())
    for keys, config, message in [
        ({"rank": 8}, {}, "model.lora.rank: it is 8, and the adapter of train.init_from has 4"),
        ({"use_rslora": True}, {}, "model.lora.use_rslora: it is true, and the adapter of train.init_from has false"),
        ({"targets": "all-linear"}, {}, "model.lora.targets: the adapter of train.init_from lacks model.layers.0.mlp"),
        (None, {}, "is a LoRA adapter. .* `lora: {}` in model"),
        ({}, {"peft_type": "PROMPT_TUNING"}, "is an adapter with peft's PROMPT_TUNING, and podtrain takes only"),
        ({}, {"alora_invocation_tokens": [3]}, "is an adapter with peft's alora_invocation_tokens"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "whose change to the base cannot be repeated"),
        ({}, {"task_type": "SEQ_CLS"}, "was trained for SEQ_CLS, and this task needs AutoModelForCausalLM"),
        ({}, {"base_model_name_or_path": None}, "does not name its base. Name the base in model.pretrained"),
    ]:
        file.write_text(json.dumps(original | config))
        # As a pod reads it, so that a key which was left open must still be.
        experiment = load_experiment(load_experiment(values, {"model.lora": keys}).to_dict())
        with pytest.raises(InputError, match=message):
            describe_data(experiment)

    file.write_text(json.dumps(original))
    describe_data(load_experiment(load_experiment(values).to_dict()))
    (folder / "adapter_model.safetensors").unlink()
    torch.save({"weight": RunsCode(tmp_path / "ran")}, folder / "adapter_model.bin")
    with pytest.raises(InputError, match=r"adapter_model\.bin is damaged, or holds something other than tensors"):
        train(values)
    assert not (tmp_path / "ran").exists()
