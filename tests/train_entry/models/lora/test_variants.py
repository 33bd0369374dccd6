"""LoRA on a mixture's experts, DoRA and rsLoRA, each held to plain peft."""

import copy
import json
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.promises.test_sharding import assert_follows
from tests.support.inference import printed
from tests.support.models.bases import edit_json, with_peft
from tests.support.models.language_models import byte_tokenizer, language_model, tiny_language_model
from tests.support.models.lora import logits_of, trained
from tests.support.models.stock_losses import LENGTHS, VOCABULARY, gradients, our_loss, random_tokens, stock_loss
from tests.support.processes import on_ranks
from tests.support.training import folder_of, history, last_checkpoint, stop_at, train
from train_entry import InputError, Trainer, load_experiment
from train_entry.distributed.autocasting import autocast, prepare_for_autocast
from train_entry.models.adaptations import FastPath
from train_entry.models.config import Lora
from train_entry.models.kernels.modules import use_kernels
from train_entry.models.lora.adapter import AdapterPlan, add_adapter, count_weights
from train_entry.models.lora.targets import choose_targets
from train_entry.runs.build_settings import BuildSettings

long = pytest.mark.long
IDS = [1, 7, 9, 11, 30, 8, 12]
MIXTURES = ["gpt_oss", "qwen3_moe", "mixtral", "qwen3_5_moe", "gemma4_text"]
KINDS = {
    "experts": ("gpt_oss", {}),
    "dora": ("qwen2", {"use_dora": True}),
    "rslora": ("llama", {"use_rslora": True}),
}


def adapted(architecture, dtype=torch.float32, **keys):
    """Returns a model with podtrain's adapter and kernels, and plain peft's model with the same config and weights."""
    model = language_model(architecture, VOCABULARY).to(dtype)
    for module in model.modules():
        module.p = 0.0  # of the base's own dropout
    plain = copy.deepcopy(model)
    plan = AdapterPlan(
        model, None, type(model), unused_modules=["model.visual"] if hasattr(model.base_model, "visual") else []
    )
    adapter = add_adapter(plan, Lora(rank=3, alpha=5, **keys))
    peft.get_peft_model(plain, copy.deepcopy(adapter.wrapper.active_peft_config))
    for name, weight in model.named_parameters():
        if "lora_B" in name or "magnitude" in name or name.endswith("bias"):
            weight.detach().add_(torch.randn_like(weight), alpha=0.05)
    plain.load_state_dict(model.state_dict())
    prepare_for_autocast(model)
    use_kernels(model, fast_path := FastPath())
    return model, plain, fast_path


def distance(found, expected):
    found, expected = (torch.cat([each[name].flatten() for name in sorted(expected)]) for each in (found, expected))
    return float((found - expected).norm() / expected.norm())


def experiment(make, folder, architecture, lora, **config):
    values, tokenizer = make("causal_lm", val=3), byte_tokenizer()
    tokenizer.add_special_tokens({"unk_token": "<|endoftext|>"})  # which transformers adds to Qwen's tokenizer
    base = tiny_language_model(folder / "base", architecture, tokenizer, **config)
    values["model"] = {"pretrained": str(base), "generation": {"max_new_tokens": 3}, "lora": {"rank": 3, **lora}}
    values["train"] = {"max_steps": 3, "batch_size": 6, "micro_batches": 2}
    return values | {"schedule": {}}


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        *KINDS.values(),
        ("qwen3_moe", {"targets": ["down_proj", "gate"]}),
        *(pytest.param(name, {"use_rslora": True}, marks=long) for name in MIXTURES),
        *(pytest.param(name, {"use_dora": True, "use_rslora": True}, marks=long) for name in ("gpt2", "gemma3_text")),
    ],
)
def test_the_loss_and_the_gradients_are_pefts_on_either_path(architecture, keys):
    model, plain, fast_path = adapted(architecture, **keys)
    tokens = random_tokens(LENGTHS)
    expected = gradients(plain, loss := stock_loss(plain, tokens))
    assert all(each.any() for each in expected.values())
    for fast_path.is_on in (True, False):
        found = gradients(model, ours := our_loss(model, tokens))
        assert ours.item() == pytest.approx(loss.item(), rel=1e-5) and distance(found, expected) < 1e-4


def test_dora_with_dropout_is_pefts_under_the_same_masks():
    model, plain, _ = adapted("qwen2", use_dora=True, dropout=0.5)
    outputs = []
    for layer in (each.model.layers[0].self_attn.q_proj for each in (model, plain)):
        layer.lora_dropout["default"].forward = lambda values: 2 * values * (torch.arange(16) % 2)
        outputs.append(layer(torch.linspace(-1, 1, 48).view(3, 16)))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("kind", ["experts", "dora"])
@pytest.mark.parametrize("has_autocast", [True, False])
def test_on_a_base_in_bf16_a_layers_gradients_are_near_pefts_in_fp32(kind, has_autocast):
    architecture, keys = KINDS[kind]
    model, plain, _ = adapted(architecture, torch.bfloat16, **keys)
    name = "model.layers.0.mlp.experts" if kind == "experts" else "model.layers.0.self_attn.q_proj"
    ours, theirs = model.get_submodule(name), plain.float().get_submodule(name)
    states, shares = torch.randn(20, 16).bfloat16(), torch.rand(20, 2).bfloat16()
    routing = (torch.rand(20, 3).topk(2).indices, shares) if kind == "experts" else ()
    with autocast(torch.device("cpu"), torch.bfloat16) if has_autocast else torch.enable_grad():
        found = gradients(ours, ours(states, *routing).float().square().sum())
    assert distance(found, gradients(theirs, theirs(states.float(), *routing).square().sum())) < 0.03


@pytest.mark.parametrize("is_fast", [True, False])
def test_no_copy_of_the_experts_is_kept_for_the_backward_pass(is_fast):
    model, _, fast_path = adapted("mixtral")
    fast_path.is_on, kept = is_fast, []
    stacks = [weight for weight in model.parameters() if weight.ndim == 3]
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        our_loss(model, random_tokens(LENGTHS))
    like_stacks = {each.data_ptr() for each in kept if sorted(each.shape) in [sorted(stack.shape) for stack in stacks]}
    assert kept and like_stacks <= {stack.data_ptr() for stack in stacks}


@pytest.mark.parametrize(
    ("architecture", "targets", "expected"),
    [
        ("mixtral", ["experts"], "mlp.experts.gate_up_proj mlp.experts.down_proj"),
        ("mixtral", ["w2", "gate"], "mlp.experts.down_proj mlp.gate.weight"),
        ("gpt_oss", r".*\.0\.mlp\.experts\.gate_up_proj", "mlp.experts.gate_up_proj"),
        ("qwen3_5_moe_text", ["up_proj"], "mlp.shared_expert.up_proj mlp.experts.gate_up_proj"),
        ("gemma4_text", ["router.proj"], "router.proj"),
    ],
)
def test_experts_and_routers_are_chosen_by_name(architecture, targets, expected):
    with torch.device("meta"):
        chosen = choose_targets(language_model(architecture), targets, [], adapts_experts=True)
    names = [*chosen.layers, *chosen.parameters]
    assert [name.removeprefix("model.layers.0.") for name in names if ".0." in name] == expected.split()


def test_all_linear_takes_the_experts_and_no_router_and_its_size_is_known_without_weights():
    model, _, _ = adapted("gemma4_text")
    weights = {name: weight.numel() for name, weight in model.named_parameters() if weight.requires_grad}
    assert sum("experts" in name for name in weights) == 16 and not any("router" in name for name in weights)
    with torch.device("meta"):
        empty = language_model("gemma4_text", VOCABULARY)
    assert count_weights(empty, Lora(rank=3), [], None, BuildSettings()) == sum(weights.values())
    earlier = choose_targets(empty, "all-linear", [], adapts_experts=False)
    assert not earlier.parameters and "model.layers.0.router.proj" in earlier.layers


def test_dora_on_experts_is_refused():
    with pytest.raises(InputError, match=r"use_dora: peft has no DoRA for a mixture's experts"):
        adapted("mixtral", use_dora=True)


@pytest.mark.parametrize(
    ("architecture", "lora", "config"),
    [
        # With a dense layer, and so many layers that peft would shorten their names.
        ("qwen3_moe", {"dropout": 0.1}, {"num_hidden_layers": 5, "mlp_only_layers": [0]}),
        *(pytest.param(name, {}, {}, marks=long) for name in MIXTURES),
        pytest.param("qwen3_moe", {}, {"moe_intermediate_size": 6}, marks=long),  # no size for grouped products
        pytest.param("llama", {"use_dora": True, "use_rslora": True, "dropout": 0.1}, {"hidden_size": 256}, marks=long),
    ],
)
def test_peft_loads_the_adapter_and_generates_what_predict_does(make, tmp_path, architecture, lora, config):
    values = experiment(make, tmp_path, architecture, lora, **config)
    trainer = trained(values)
    loaded = with_peft(folder := tmp_path / "run/model")
    loaded.set_experts_implementation("eager")  # which takes any size
    assert trainer.task.adaptations.may_pack
    assert all(each.any() for each in load_file(folder / "adapter_model.safetensors").values())
    torch.testing.assert_close(logits_of(loaded, IDS), logits_of(trainer.model, IDS), atol=1e-4, rtol=1e-4)

    (tmp_path / "new.jsonl").write_text(json.dumps({"messages": (chat := [{"role": "user", "content": "a cat"}])}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
    written = loaded.generate(input_ids=ids, max_new_tokens=3, eos_token_id=[2, 4])[0, ids.shape[1] :]
    (row,) = printed("predict", tmp_path / "run", tmp_path / "new.jsonl")
    assert row["prediction"].strip() == tokenizer.decode(written[(written > 2) & (written != 4)]).strip()


def test_a_stored_run_whose_experts_were_frozen_goes_on_so(make, tmp_path):
    values = experiment(make, tmp_path, "mixtral", {})
    values["train"]["precision"] = "fp32"
    with mock.patch("train_entry.models.lora.targets._expert_stacks", return_value=[]):  # as in release 0.2.0
        stop_at(values, 1)
    record = json.loads((file := tmp_path / "run/run.json").read_text())
    del record["build"], record["identity"]["model.lora.use_dora"], record["identity"]["model.lora.use_rslora"]
    file.write_text(json.dumps(record))
    edit_json(file, format=1, first_version="0.2.0")
    train(values)
    assert not any("experts" in name for name in load_file(tmp_path / "run/model/adapter_model.safetensors"))


def train_each(variants):
    for values, overrides in variants:
        train(values, overrides)


@long
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_exact_run_has_the_same_bits_when_sharded_and_recomputed(make, tmp_path, precision):
    runs = {kind: experiment(make, tmp_path / kind, *case) for kind, case in KINDS.items()}
    keys = {"train.exact": True, "train.precision": precision, "model.lora.dropout": 0.1}
    train_each((values, keys | {"output": tmp_path / kind / "one"}) for kind, values in runs.items())
    keys |= {"train.shard": "all", "train.gradient_checkpointing": "all"}
    on_ranks(2, train_each, [(values, keys | {"output": tmp_path / kind / "two"}) for kind, values in runs.items()])
    for kind in runs:
        assert last_checkpoint(tmp_path / kind / "two") == last_checkpoint(tmp_path / kind / "one"), kind
        assert folder_of(tmp_path / kind / "two").models.current().files


@long
@pytest.mark.parametrize("kind", ["experts", "dora"])
@pytest.mark.parametrize("dtype", [None, "nf4"])
def test_a_run_on_the_simulated_gpu_follows_one_on_cpu(make, tmp_path, kind, dtype, request):
    values = experiment(make, tmp_path, *KINDS[kind], **{"hidden_size": 64, "intermediate_size": 64} if dtype else {})
    values["model"]["dtype"] = dtype
    train(values)
    request.getfixturevalue("gpu")
    keys = {"train.device": "cuda", "train.precision": "bf16", "output": str(tmp_path / "gpu")}
    trainer = Trainer(load_experiment(values, keys | {"train.gradient_checkpointing": "all"}))
    trainer.fit()
    found, expected = ([row["loss"] for row in history(output)] for output in (keys["output"], values["output"]))
    assert trainer.task.adaptations.may_pack and found == pytest.approx(expected, rel=0.03)


@long
def test_compiled_experts_follow_plain_ones(make, tmp_path):
    values = experiment(make, tmp_path, "mixtral", {}, num_hidden_layers=1) | {"optimizer": {"type": "sgd", "lr": 0.05}}
    train(values, {"data.val": None})
    train(values, {"data.val": None, "train.compile": True, "output": str(tmp_path / "compiled")})
    assert_follows(tmp_path / "compiled", values["output"])
