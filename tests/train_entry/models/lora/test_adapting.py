"""What trains under `model.lora`, and what is refused."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.inference import printed
from tests.support.models.lora import downloaded, logits_of, trained, with_lora
from tests.support.processes import on_ranks, write_experiment
from tests.support.training import (
    checkpoint_tensors,
    encoded,
    first_gradients,
    fit,
    folder_of,
    history,
    last_checkpoint,
    stop_at,
    weights_of,
)
from train_entry import Draw, InputError, Trainer, load_experiment

IDS = [2, 7, 9, 11, 3]
LABELS = {"id2label": dict(enumerate(["bird", "cat", "dog"]))}


def adapter_config(run):
    return json.loads((run / "model/adapter_config.json").read_text())


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert"])
def test_peft_loads_the_adapter_with_its_head_and_so_does_a_pipeline_once_merged(make, tmp_path, architecture):
    model = trained(with_lora(make("classification", architecture), lora={})).model
    assert type(model).__module__.startswith("transformers.")
    expected = logits_of(model, IDS)
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "run/model", **LABELS)
    torch.testing.assert_close(logits_of(loaded, IDS), expected)

    pipeline = transformers.pipeline("text-classification", downloaded(tmp_path / "run", tmp_path / "plain", True))
    torch.testing.assert_close(logits_of(pipeline.model, IDS), expected, atol=1e-5, rtol=1e-5)
    ours = printed("predict", tmp_path / "run", tmp_path / "val.csv")
    assert [row["label"] for row in pipeline([row["text"] for row in ours])] == [row["prediction"] for row in ours]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("task", ["classification", "tagging", "masked_lm"])
def test_a_run_its_download_and_its_merged_model_give_the_best_validation_loss(make, tmp_path, task, dtype):
    Trainer(load_experiment(with_lora(make(task), dtype=dtype, added_tokens=["red cat"]))).fit()
    run = tmp_path / "run"
    best = min(row["loss"] for row in history(run, "val"))
    assert printed("evaluate", run)[0]["loss"] == pytest.approx(best, rel=1e-6)
    assert printed("evaluate", downloaded(run, tmp_path / "adapter"))[0]["loss"] == pytest.approx(best, rel=1e-6)
    merged = printed("evaluate", downloaded(run, tmp_path / "plain", merge=True))[0]["loss"]
    assert merged == pytest.approx(best, rel=1e-5 if dtype == "fp32" else 2e-2)


@pytest.mark.parametrize("added_tokens", [None, ["red"], ["the red"]])
@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert"])
def test_masked_lm_has_the_gradients_of_the_stock_forward_pass(make, architecture, added_tokens):
    values = with_lora(make("masked_lm", architecture), dropout=0.0, added_tokens=added_tokens)
    trainer = trained(values, {"train.epochs": 1})
    task, model = trainer.task, trainer.model.train()
    batch = task.batch(encoded(trainer, "train"), Draw(np.arange(22), 0))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    ours = torch.autograd.grad(task.losses(task.forward(model, batch), batch)["loss"], weights)

    sequences = batch.tokens.ids.split(batch.tokens.lengths.tolist())
    logits = torch.cat([model(input_ids=ids[None]).logits[0] for ids in sequences])[batch.positions]
    stock = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, batch.labels, reduction="sum"), weights)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)


def test_peft_loads_the_adapter_of_a_masked_lm_whose_head_was_new(make, tmp_path):
    model = trained(with_lora(make("masked_lm"), added_tokens=["the red"])).model
    loaded = peft.AutoPeftModel.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(logits_of(loaded, IDS), logits_of(model, IDS))


def test_only_the_adapters_and_the_head_train_and_are_in_a_checkpoint(make, tmp_path, tiny):
    weights = fit(with_lora(make("tagging"), lora={"targets": ["query"]}))
    layers = [f"bert.encoder.layer.{n}.attention.self.query.lora_{m}.default.weight" for n in (0, 1) for m in "AB"]
    heads = [f"classifier.modules_to_save.default.{name}" for name in ("weight", "bias")]
    expected = {f"model/{name}" for name in [*layers, *heads, "word_attention.modules_to_save.default.weight"]}
    assert {name for name in checkpoint_tensors(tmp_path / "run") if name.startswith("model/")} == expected
    stored = load_file(tiny() / "model.safetensors")
    frozen = {name.replace(".base_layer", "").removeprefix("bert."): value for name, value in weights.items()}
    assert all(np.array_equal(frozen[name], value) for name, value in stored.items() if "pooler" not in name)


def test_frozen_weights_stay_in_the_checkpoints_of_a_run_without_lora(make, tmp_path):
    fit(make(), {"model.freeze": "encoder", "train.epochs": 1})
    assert "model/bert.embeddings.word_embeddings.weight" in checkpoint_tensors(tmp_path / "run")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("task", ["classification", "masked_lm"])
def test_frozen_weights_are_held_in_bf16_and_what_trains_in_fp32(make, tmp_path, task, precision):
    values = with_lora(make(task), dropout=0.0)
    model = trained(values, {"model.dtype": "bf16", "train.precision": precision}).model
    kinds = {(weight.requires_grad, weight.dtype) for weight in model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    trained(values, {"output": tmp_path / "fp32"})
    losses = [[row["loss"] for row in history(tmp_path / name)] for name in ("run", "fp32")]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)


def test_recomputation_leaves_the_gradient_of_every_adapter_as_it_is(make, tmp_path):
    values = with_lora(make(), lora={"dropout": 0.2})
    variants = [{"output": tmp_path / str(on), "train.gradient_checkpointing": on} for on in (False, True)]
    plain, recomputed = first_gradients(values, [each | {"train.epochs": None} for each in variants])
    assert all(np.array_equal(plain[name], recomputed[name]) for name in plain)
    moved = load_file(tmp_path / "True/model/adapter_model.safetensors")
    assert [bool(value.any()) for name, value in moved.items() if "lora_B" in name] == [True] * 13


def test_a_run_with_adapter_dropout_that_stops_at_every_step_ends_as_an_unbroken_one(make, tmp_path):
    values = with_lora(make(), dropout=0.0, lora={"dropout": 0.3}, added_tokens=["red cat"])
    fit(values, {"output": tmp_path / "unbroken"})
    for step in range(1, 9):
        stop_at(values, step)
    fit(values)
    assert last_checkpoint(tmp_path / "run") == last_checkpoint(tmp_path / "unbroken")
    files = [folder_of(tmp_path / name).models.current().files for name in ("run", "unbroken")]
    assert [file.sha256 for file in files[0].values()] == [file.sha256 for file in files[1].values()]
    fit(values, {"output": tmp_path / "undropped", "model.lora.dropout": 0.0})
    assert last_checkpoint(tmp_path / "undropped") != last_checkpoint(tmp_path / "unbroken")


@pytest.mark.long
def test_an_exact_run_has_the_same_bits_and_files_on_one_process_and_on_two(make, tmp_path):
    values = with_lora(make("masked_lm"), lora={"dropout": 0.3}, added_tokens=["the red"])
    values["train"] |= {"exact": True, "micro_batches": 4}
    fit(values, {"output": tmp_path / "one"})
    on_ranks(2, fit, values)
    assert last_checkpoint(tmp_path / "run") == last_checkpoint(tmp_path / "one")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert (tmp_path / "run/model" / name).read_bytes() == (tmp_path / "one/model" / name).read_bytes()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_merged_weight_is_the_sum_in_float64_rounded_once(make, tmp_path, tiny, dtype):
    trained(with_lora(make(), dtype=dtype, lora={"rank": 4, "alpha": 6}))
    merged = load_file(downloaded(tmp_path / "run", tmp_path / "plain", merge=True) / "model.safetensors")
    adapter = load_file(tmp_path / "run/model/adapter_model.safetensors")
    layers = [name.removesuffix(".lora_A.weight") for name in adapter if "lora_A" in name]
    assert len(layers) == 13
    for layer in layers:
        name = f"{layer.removeprefix('base_model.model.bert.')}.weight"
        frozen = load_file(tiny() / "model.safetensors")[name].to(torch.bfloat16 if dtype == "bf16" else torch.float32)
        update = adapter[f"{layer}.lora_B.weight"].double() @ adapter[f"{layer}.lora_A.weight"].double()
        assert torch.equal(merged[f"bert.{name}"], (frozen.double() + 6 / 4 * update).float())


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("value", ["0.attention.self.value", "1.attention.self.value"]),
        (["1.output.dense", "key"], ["0.attention.self.key", "1.attention.self.key", "1.output.dense"]),
        (r".*\.1\..*(query|key)", ["1.attention.self.key", "1.attention.self.query"]),
    ],
)
def test_targets_are_names_or_a_regular_expression(make, tmp_path, targets, expected):
    trained(with_lora(make(), lora={"targets": targets}), {"train.epochs": 1})
    assert adapter_config(tmp_path / "run")["target_modules"] == [f"bert.encoder.layer.{name}" for name in expected]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.lora.targets": ["query", "q_proj"]}, "'q_proj' matches no linear layer. Choose from: query, key, val"),
        ({"model.lora.targets": "query|key"}, "must match a whole name, such as bert.encoder.layer.0"),
        ({"model.lora.targets": "(query"}, "model.lora.targets: .* is not a regular expression"),
        ({"model.lora.targets": ["decoder"]}, "shares its weights with the embeddings"),
        ({"model.freeze": "embeddings"}, "model.freeze: LoRA freezes all"),
        ({"model.pretrained": None, "model.config": {"model_type": "bert"}}, "model.lora: it adapts a pretrained"),
        ({"model.lora": None, "model.dtype": "bf16"}, "model.dtype: .* Add model.lora"),
        ({"model.dtype": "bf16", "train.precision": "fp16"}, "model.dtype: .* fp16"),
    ],
)
def test_keys_that_cannot_work_are_refused(make, overrides, message):
    with pytest.raises(InputError, match=message):
        fit(with_lora(make("masked_lm")), overrides)


def test_init_from_goes_on_training_the_same_adapter(make, tmp_path):
    values = with_lora(make("tagging"), added_tokens=["zz"])
    first = trained(values).model
    again = {"output": tmp_path / "again", "train.init_from": tmp_path / "run", "model.pretrained": None}
    with Trainer(load_experiment(values, again | {"model.added_tokens": None})) as trainer:
        before = weights_of(trainer.model)
        ids = trainer.task.tokenizer("xyzzy ada").input_ids
        torch.testing.assert_close(logits_of(trainer.model, ids), logits_of(first, ids))
        trainer.fit()
    moved = {name for name, value in weights_of(trainer.model).items() if not np.array_equal(value, before[name])}
    assert moved == {name for name, weight in first.named_parameters() if weight.requires_grad}
    assert adapter_config(tmp_path / "again") == adapter_config(tmp_path / "run")

    for overrides, message in [
        ({"model.lora.rank": 4}, "model.lora.rank: it is 4, and the adapter of train.init_from has 2"),
        ({"model.lora.targets": "query"}, "model.lora.targets: the adapter of train.init_from also has bert.enc"),
        ({"model.lora": None}, "train.init_from: .*/run is a LoRA adapter.*download --merge"),
        ({"train.init_from": None, "model.pretrained": tmp_path / "run"}, "model.pretrained: .*/run is a LoRA adapter"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(values, again | {"output": tmp_path / "refused"} | overrides)
    with pytest.raises(InputError, match=r"train.init_from: .*/run is a LoRA adapter.*the same task"):
        fit(with_lora(make()), again | {"output": tmp_path / "refused"})
    with pytest.raises(InputError, match=r"model\.language_model: .*/run is a LoRA adapter"):
        fit(make("probe"), {"model.language_model": tmp_path / "run", "output": tmp_path / "refused"})


def test_an_adapter_teaches_and_predicts_as_its_merged_model_does(make, tmp_path):
    trained(with_lora(make()))
    models = [tmp_path / "run", downloaded(tmp_path / "run", tmp_path / "plain", merge=True)]
    for number, model in enumerate(models):
        fit(make(), {"distill.teacher": model, "output": tmp_path / f"student-{number}", "train.epochs": 1})
    losses = [[row["loss"] for row in history(tmp_path / f"student-{number}")] for number in (0, 1)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    scores = [printed("evaluate", write_experiment(tmp_path, make()), model=model)[0] for model in models]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    with pytest.raises(InputError, match="has no trained head for tagging"):
        printed("evaluate", write_experiment(tmp_path, make("tagging")), model=models[0])


def test_an_adapter_with_a_missing_or_an_unexpected_key_is_refused(make, tmp_path):
    fit(with_lora(make()), {"train.epochs": 1})
    folder = downloaded(tmp_path / "run", tmp_path / "adapter")
    weights = load_file(tmp_path / "run/model/adapter_model.safetensors")
    name = "bert.encoder.layer.0.output.dense.lora_B.weight"
    for changed, message in [
        ({key: value for key, value in weights.items() if not key.endswith(name)}, f"the adapter lacks {name}"),
        (weights | {"extra": torch.zeros(1)}, "the adapter has the unexpected extra"),
    ]:
        save_file(changed, folder / "adapter_model.safetensors")
        with pytest.raises(InputError, match=message):
            printed("evaluate", folder)


def test_added_tokens_get_seeded_rows_that_train_in_full_fine_tuning(make, tmp_path, tiny):
    values, size = make(), len(transformers.AutoTokenizer.from_pretrained(tiny()))
    values["model"]["added_tokens"] = ["red cat", "dog the"]
    tables = [trained(values, {"output": tmp_path / name}).model.get_input_embeddings().weight for name in "ab"]
    assert len(tables[0]) == size + 2 and torch.equal(*tables)
    pipeline = transformers.pipeline("text-classification", tmp_path / "a/model")
    assert pipeline.tokenizer("dog the red cat", add_special_tokens=False).input_ids == [size + 1, size]
    assert torch.equal(pipeline.model.get_input_embeddings().weight, tables[0])
