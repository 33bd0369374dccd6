"""Quantised checkpoints: FP8 and MXFP4 load as ordinary models, and any other method is refused."""

# ruff: noqa: F811

import itertools
import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from launcher.actions.checking.previewing import check_local_inputs
from tests.support.gpu import simulated_gpu
from tests.support.inference import printed
from tests.support.models.bases import with_transformers
from tests.support.models.language_models import tiny_language_model
from tests.support.models.lora import downloaded, logits_of, trained
from tests.support.processes import on_ranks
from tests.support.tasks.decoders import decoder, experiment  # noqa: F401
from tests.support.training import history, last_checkpoint, train
from train_entry import load_experiment
from train_entry.distributed.deferred import Deferred, deferring_weights, values_of
from train_entry.errors import InputError
from train_entry.models.sources import ModelSource, loading

long = pytest.mark.long
AUTO = transformers.AutoModelForCausalLM
ROWS = [{"prompt": "the cat", "completion": " runs"}, {"prompt": "a dog", "completion": " sleeps in paris"}]
GPT_OSS = {"num_local_experts": 2, "num_experts_per_tok": 2, "hidden_size": 32, "intermediate_size": 64}


def in_fp8_blocks(name, weight, block=(12, 10)):
    """Returns what a checkpoint stores for a matrix, and the values that it stands for. The last blocks are partial."""
    grid = [math.ceil(size / length) for size, length in zip(weight.shape, block, strict=True)]
    codes, scales, values = torch.empty_like(weight), torch.empty(grid), torch.empty_like(weight)
    for row, column in itertools.product(*map(range, grid)):
        part = slice(row * block[0], (row + 1) * block[0]), slice(column * block[1], (column + 1) * block[1])
        scales[row, column] = weight[part].abs().max() / 448
        codes[part] = (weight[part] / scales[row, column]).to(torch.float8_e4m3fn).float()
        values[part] = codes[part] * scales[row, column]
    return {name: codes.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}, values


def in_fp8_whole(name, weight):
    stored, values = in_fp8_blocks(name, weight, weight.shape)
    stored[f"{name}_scale_inv"] = stored[f"{name}_scale_inv"].squeeze()
    return stored | {name.replace(".weight", ".activation_scale"): torch.tensor(0.1)}, values


def in_mxfp8(name, weight):
    blocks = weight.unflatten(1, (-1, 8))
    exponents = blocks.abs().amax(-1).log2().floor() - 7
    codes = (blocks / 2 ** exponents[..., None]).to(torch.float8_e4m3fn)
    stored = {name: codes.flatten(1), f"{name}_scale_inv": (exponents + 127).to(torch.uint8)}
    return stored, (codes.float() * 2 ** exponents[..., None]).flatten(1)


def in_mxfp4(name, weight):
    """Follows the OCP's definition: a sign, two bits of exponent and one of mantissa, and a shared power of two."""
    numbers = torch.tensor([2.0 ** (e - 1) * (1 + m / 2) if e else m / 2 for e in range(4) for m in range(2)])
    blocks = weight.mT.unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
    nearest = ((blocks.abs() / 2**exponents)[..., None] - numbers).abs().argmin(-1)
    codes = nearest + 8 * (blocks < 0)
    stored = {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": exponents[..., 0] + 127}
    values = (blocks.sign() * numbers[nearest] * 2**exponents).flatten(-2).mT
    return {key: each.to(torch.uint8).contiguous() for key, each in stored.items()}, values.contiguous()


FORMATS = {
    "fp8": ("llama", {}, in_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [12, 10]}),
    "fp8 experts": ("mixtral", {}, in_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [12, 10]}),
    "fp8 whole": ("llama", {}, in_fp8_whole, {"quant_method": "fp8", "weight_block_size": None}),
    "fp8 with a tower": ("mistral3", {}, in_fp8_whole, {"quant_method": "fp8", "weight_block_size": None}),
    "mxfp8": ("llama", {}, in_mxfp8, {"quant_method": "mxfp8", "weight_block_size": [1, 8]}),
    "mxfp4": ("gpt_oss", GPT_OSS, in_mxfp4, {"quant_method": "mxfp4"}),
}


def declare(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def quantized(tmp_path, kind):
    """Saves a quantised model in two files, and a plain one with the values that it stands for. Returns both."""
    architecture, sizes, quantize, quantization = FORMATS[kind]
    folder, plain = (tiny_language_model(tmp_path / name, architecture, **sizes) for name in ("quantized", "plain"))
    stored, values = {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        is_chosen = weight.ndim == (3 if kind == "mxfp4" else 2) and ".layers." in name and ".gate." not in name
        tensors, values[name] = quantize(name, weight) if is_chosen else ({name: weight}, weight)
        stored |= tensors
    save_file(values, plain / "model.safetensors", metadata={"format": "pt"})
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(stored)}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    transformers.GenerationConfig(eos_token_id=[2, 4]).save_pretrained(folder)
    return declare(folder, quantization), plain


@pytest.mark.parametrize("kind", FORMATS)
def test_the_weights_are_those_that_the_format_defines_also_when_they_are_deferred(tmp_path, kind):
    folder, plain = quantized(tmp_path, kind)
    auto = transformers.AutoModelForImageTextToText if kind == "fp8 with a tower" else AUTO
    for dtype in (torch.float32, torch.bfloat16):
        expected = auto.from_pretrained(plain, dtype=dtype).state_dict()
        model, _ = ModelSource(str(folder)).load_model(auto, dtype=dtype)
        torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)
        assert model.generation_config.eos_token_id == [2, 4] and "quantization_config" not in model.config.to_dict()
    with deferring_weights():
        model, _ = ModelSource(str(folder)).load_model(auto, dtype=dtype)
    assert all(isinstance(weight, Deferred) for weight in model.parameters() if weight.ndim > 1)
    torch.testing.assert_close(
        {name: values_of(each) for name, each in model.state_dict().items()}, expected, atol=0, rtol=0
    )


@pytest.mark.parametrize("kind", ["mxfp4", pytest.param("fp8 experts", marks=long)])
def test_on_an_h100_an_adapter_gets_the_gradients_that_it_does_on_the_plain_model(tmp_path, experiment, kind):
    models = quantized(tmp_path, kind)
    keys = {"model.lora": {}, "train.device": "cuda", "validation.examples": 1, "model.generation.max_new_tokens": 2}
    with simulated_gpu(count=1, capability=(9, 0)) as gpu:
        for model in models:
            train(experiment(ROWS, model), keys | {"output": model.with_suffix(".run"), "train.max_steps": 2})
        assert gpu.operators["_grouped_mm"]
    found, expected = (history(model.with_suffix(".run")) for model in models)
    for name in ("loss", "gradient_norm"):
        assert [row.get(name, 0) for row in found] == pytest.approx([row.get(name, 0) for row in expected], rel=1e-3)


def test_transformers_reads_the_mxfp4_of_these_tests_as_they_do(tmp_path):
    folder, plain = quantized(tmp_path, "mxfp4")
    theirs = AUTO.from_pretrained(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    torch.testing.assert_close(theirs.state_dict(), AUTO.from_pretrained(plain).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("mxfp4", True),
        *(pytest.param(*case, marks=long) for case in [("fp8", True), ("fp8 experts", False), ("mxfp4", False)]),
    ],
)
def test_a_run_equals_one_on_the_plain_model_and_exports_a_plain_model(tmp_path, experiment, kind, lora):
    folder, plain = quantized(tmp_path, kind)
    keys = {"train.exact": True} | ({"model.lora": {"targets": ["v_proj"]}} if lora else {})
    model = trained(experiment(ROWS, folder), keys).model
    trained(experiment(ROWS, plain), keys | {"output": tmp_path / "other"})
    assert history(tmp_path / "run") == history(tmp_path / "other")
    if lora:
        assert model.model.layers[0].self_attn.v_proj.lora_B["default"].weight.any()

    exported = downloaded(tmp_path / "run", tmp_path / "exported", merge=True)
    for file in [*exported.glob("*.json"), *(tmp_path / "run/model").glob("*.json")]:
        assert "quantization_config" not in file.read_text()
    torch.testing.assert_close(
        logits_of(with_transformers(exported), [1, 7, 9]), logits_of(model, [1, 7, 9]), atol=1e-4, rtol=1e-4
    )


@long
@pytest.mark.parametrize("kind", ["mxfp4", "fp8 experts"])
def test_a_sharded_run_has_the_bits_of_one_on_the_plain_model(tmp_path, experiment, kind):
    folder, plain = quantized(tmp_path, kind)
    keys = {"train.exact": True, "train.micro_batches": 2, "train.precision": "bf16", "train.max_steps": 2}
    train(experiment(ROWS, plain), keys)
    on_ranks(2, train, experiment(ROWS, folder), keys | {"train.shard": "all", "output": tmp_path / "sharded"})
    assert last_checkpoint(tmp_path / "sharded") == last_checkpoint(tmp_path / "run")
    assert "quantization_config" not in with_transformers(tmp_path / "sharded/model").config.to_dict()


@long
def test_a_probe_gets_the_embeddings_of_the_plain_model(tmp_path, make):
    values, models = make("probe"), quantized(tmp_path, "fp8 with a tower")
    for model in models:
        train(values, {"model.language_model": model, "model.layer": None, "output": model.with_suffix(".run")})
    found, expected = ([row["loss"] for row in history(model.with_suffix(".run"))] for model in models)
    assert found == pytest.approx(expected, rel=1e-5)


@long
def test_evaluate_scores_a_quantized_model_as_it_does_the_plain_one(tmp_path, experiment):
    models = quantized(tmp_path, "fp8")
    (file := tmp_path / "experiment.yaml").write_text(json.dumps(experiment(ROWS, models[1])))
    found, expected = (printed("evaluate", file, tmp_path / "rows.jsonl", model)[0] for model in models)
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-6)


def test_an_fp8_weight_whose_scale_is_missing_is_refused(tmp_path):
    folder = declare(tiny_language_model(tmp_path), {"quant_method": "fp8"})
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"].to(torch.float8_e4m3fn)}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    with pytest.raises(InputError, match=r"lm_head\.weight is stored as FP8, and has no scale"), loading("model", "it"):
        ModelSource(str(folder)).load_model(AUTO, dtype=torch.float32)


@pytest.mark.parametrize(
    "method", ["gptq", *(pytest.param(each, marks=long) for each in ("awq", "bitsandbytes", None))]
)
def test_any_other_method_is_refused_by_validate_too(tmp_path, experiment, decoder, method):
    values = experiment(ROWS, declare(tiny_language_model(tmp_path / "model"), {"quant_method": method, "bits": 4}))
    for refusing in (trained, lambda values: check_local_inputs(load_experiment(values))):
        with pytest.raises(InputError, match=f"^model.pretrained: .*model is quantised with {method or 'a method'}"):
            refusing(values)
    check_local_inputs(load_experiment(values, {"model.pretrained": decoder, "model.tokenizer": tmp_path / "model"}))
