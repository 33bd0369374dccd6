"""QLoRA, held to peft on bitsandbytes' own layers."""

# ruff: noqa: F811

import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from tests.support.inference import printed
from tests.support.models.bases import edit_json, edit_weights, saved_base, with_transformers
from tests.support.models.lora import downloaded, logits_of, trained
from tests.support.models.stock_losses import ALL_PACKED, long_unless
from tests.support.processes import on_ranks
from tests.support.tasks.decoders import decoder, experiment, sequences, whole_batch  # noqa: F401
from tests.support.training import history, train
from train_entry import Callback, Trainer, load_experiment
from train_entry.distributed.deferred import values_of
from train_entry.errors import InputError
from train_entry.models.quantized.four_bits import FourBits, expansion_of

pytest.importorskip("bitsandbytes")
long = pytest.mark.long

ROWS = [{"prompt": "the cat", "completion": " runs"}, {"prompt": "a dog", "completion": " sleeps in paris"}]
LORA = {"model.lora": {"rank": 2}, "model.dropout": 0.0}
QLORA = LORA | {"model.dtype": "nf4"}
IDS = [1, 40, 41, 42, 43, 44, 45]


def with_bitsandbytes(folder, **options):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32} | options
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32)


def published(folder, architecture="llama", **options):
    """Saves a model as bitsandbytes' users publish one."""
    with_bitsandbytes(saved_base(folder / "plain", architecture), **options).save_pretrained(folder / "published")
    transformers.AutoTokenizer.from_pretrained(folder / "plain").save_pretrained(folder / "published")
    return folder / "published"


def in_four_bits(model):
    return {name.replace(".base_layer", "") for name, weight in model.named_parameters() if expansion_of(weight)}


class Gradients(Callback):
    """Records each step's gradients, and the adapter after it."""

    def __init__(self):
        self.gradients, self.adapters = {}, {}

    def on_step(self, trainer, step, losses):
        weights = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
        self.gradients[step] = {name: weight.grad.clone() for name, weight in weights.items()}
        self.adapters[step] = {name: weight.detach().clone() for name, weight in weights.items()}


def pefts_gradients(base, adapter, batch, **lora):
    """The model is new and stays in training mode, in which bitsandbytes' layers do not repack their weights."""
    config = peft.LoraConfig(r=2, lora_alpha=4, **{"target_modules": "all-linear"} | lora)
    model = peft.get_peft_model(base, config).base_model.model.train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    assert not model.load_state_dict(adapter, strict=False).unexpected_keys
    labels = torch.where(torch.as_tensor(batch.is_target), batch.tokens.ids, -100).split(batch.tokens.lengths.tolist())
    for ids, targets in zip(sequences(batch.tokens), labels, strict=True):
        logits = model(input_ids=torch.tensor([ids])).logits[0]
        loss = torch.nn.functional.cross_entropy(logits[:-1], targets[1:], reduction="sum")
        (loss / int(batch.is_target.sum())).backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def check_gradients(values, keys, reference, **lora):
    """Step 2 comes before the first validation, which also generates, and step 3 after it."""
    keys = keys | {"train.max_steps": 3, "train.clip_norm": None, "validation": {"every_steps": 2, "examples": 1}}
    seen, (_, batch) = Gradients(), whole_batch(values)
    trainer = Trainer(load_experiment(values, keys | {"model.generation.max_new_tokens": 2}), callbacks=[seen])
    trainer.fit()
    assert [row["step"] for row in history(values["output"], "val")] == [2, 3]
    assert trainer.task.adaptations.fast_path.is_on
    for step in (2, 3):
        expected = pefts_gradients(reference(), seen.adapters[step - 1], batch, **lora)
        assert min(gradient.norm() for gradient in expected.values()) > 1e-4
        torch.testing.assert_close(seen.gradients[step], expected, rtol=1e-3, atol=1e-5)
    return trainer.model


@pytest.mark.parametrize("architecture", long_unless(["llama", "gpt2", "qwen3", "gemma3_text", "lfm2"], ["llama"]))
@pytest.mark.parametrize("recomputes", [False, pytest.param("all", marks=long)])
def test_the_gradients_are_pefts_before_and_after_a_validation(tmp_path, experiment, architecture, recomputes):
    base = saved_base(tmp_path / "base", architecture, hidden_size=64, intermediate_size=64)
    keys = QLORA | {"train.gradient_checkpointing": recomputes}
    model = check_gradients(experiment(ROWS, base), keys, lambda: with_bitsandbytes(base))
    theirs = {name for name, weight in with_bitsandbytes(base).named_parameters() if weight.dtype == torch.uint8}
    assert in_four_bits(model) == theirs != set()


@long
@pytest.mark.parametrize("variant", ["use_dora", "use_rslora"])
def test_the_gradients_of_a_variant_are_pefts(tmp_path, experiment, variant):
    base = saved_base(tmp_path / "base", hidden_size=64, intermediate_size=64)
    keys = QLORA | {f"model.lora.{variant}": True}
    assert in_four_bits(
        check_gradients(experiment(ROWS, base), keys, lambda: with_bitsandbytes(base), **{variant: True})
    )


@long
def test_the_gradients_of_experts_are_pefts_on_the_rounded_stacks(tmp_path, experiment):
    """transformers leaves stacks of experts unquantised."""
    from bitsandbytes import functional

    base = saved_base(tmp_path / "base", "mixtral", hidden_size=64, intermediate_size=64, router_aux_loss_coef=0.0)

    def reference():
        model = with_bitsandbytes(base)
        for stack in (weight for weight in model.parameters() if weight.ndim == 3):
            stack.data = functional.dequantize_4bit(*functional.quantize_4bit(stack.data, quant_type="nf4"))
        return model

    targets = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    targets["target_modules"] = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = check_gradients(experiment(ROWS, base), QLORA, reference, **targets)
    assert sum("experts" in name for name in in_four_bits(model)) == 4


PUBLISHED = {
    "nested": ("llama", {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "o_proj"]}),
    "fp4": ("llama", {"bnb_4bit_quant_type": "fp4"}),
    "stored_as_floats": ("llama", {"bnb_4bit_quant_storage": torch.float32}),
    "transposed": ("gpt2", {}),
}


@pytest.mark.parametrize("kind", long_unless(PUBLISHED, ["nested"]))
@pytest.mark.parametrize("dtype", long_unless([None, "nf4", "fp32"], [None]))
def test_a_base_that_is_published_in_four_bits_trains_as_it_is(tmp_path, experiment, kind, dtype):
    architecture, options = PUBLISHED[kind]
    base = published(tmp_path, architecture, **options)

    def reference():
        return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)

    model = check_gradients(experiment(ROWS, base), LORA | {"model.dtype": dtype}, reference)
    theirs = {name for name, weight in reference().named_parameters() if hasattr(weight, "quant_state")}
    assert theirs and in_four_bits(model) == (set() if dtype == "fp32" else theirs)
    plain = with_transformers(downloaded(tmp_path / "run", tmp_path / "merged", merge=True, step=3))
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    torch.testing.assert_close(logits_of(plain, IDS), logits_of(model, IDS), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", long_unless([None, "nf4"], ["nf4"]))
def test_experts_that_are_published_one_by_one_keep_their_codes(tmp_path, experiment, dtype):
    """transformers 4 had a linear layer for each of an expert's matrices."""
    from bitsandbytes import functional

    plain, values = saved_base(tmp_path / "plain", "mixtral", hidden_size=64, intermediate_size=128), {}
    base = shutil.copytree(plain, tmp_path / "published")

    def quantize(weights):
        for name in [name for name in weights if "_proj" in name or "experts" in name]:
            weights[name], state = functional.quantize_4bit(weights[name].float(), compress_statistics=True)
            values[name] = functional.dequantize_4bit(weights[name], state)
            weights |= {f"{name}.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}

    edit_weights(base, quantize)
    edit_weights(plain, lambda weights: weights.update(values))
    edit_json(base / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    keys = {"model.dtype": dtype, "optimizer.lr": 1e-12, "train.max_steps": 1}
    model = trained(experiment(ROWS, base), LORA | keys).model
    assert sum("experts" in name for name in in_four_bits(model)) == 4
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32), IDS)
    merged = with_transformers(downloaded(tmp_path / "run", tmp_path / "merged", dtype="fp32"))
    for each in (model, merged):
        torch.testing.assert_close(logits_of(each, IDS), expected, rtol=1e-4, atol=1e-4)


@long
@pytest.mark.parametrize("keys", [{}, LORA | {"train.shard": "all"}], ids=["whole", "sharded"])
def test_a_published_base_is_expanded_to_train_whole_or_sharded(tmp_path, experiment, keys):
    values = experiment(ROWS, published(tmp_path, bnb_4bit_use_double_quant=True))
    train(values, LORA | {"output": tmp_path / "in-4-bits"})
    on_ranks(2, train, values, keys)
    assert history(tmp_path / "run")[0]["loss"] == pytest.approx(history(tmp_path / "in-4-bits")[0]["loss"], rel=1e-5)


@pytest.mark.parametrize("part", long_unless(["", ".absmax", ".nested_absmax"], [".absmax"]))
def test_a_published_base_with_a_short_tensor_is_refused(tmp_path, experiment, part):
    base, name = published(tmp_path, bnb_4bit_use_double_quant=True), f"model.layers.0.mlp.up_proj.weight{part}"
    edit_weights(base, lambda weights: weights.update({name: weights[name][: len(weights[name]) // 2]}))
    with pytest.raises(InputError, match=r"up_proj\.weight is stored in 4 bits, and its codes or scales do not fit"):
        trained(experiment(ROWS, base), LORA)


@pytest.mark.parametrize("architecture", long_unless([*ALL_PACKED, "opt", "falcon_h1"], ["qwen3_moe"]))
def test_a_merge_gives_the_logits_that_were_trained(tmp_path, experiment, architecture):
    """Most layers have no adapter here, and must be merged with their rounding all the same."""
    base = saved_base(tmp_path / "base", architecture, torch.float32)
    targets = {"gpt2": "c_fc", "phi3": "qkv_proj", "gpt_neox": "dense"}.get(architecture, "q_proj")
    model = trained(experiment(ROWS, base), QLORA | {"model.lora.targets": [targets]}).model
    plain = with_transformers(downloaded(tmp_path / "run", tmp_path / "merged", merge=True))
    torch.testing.assert_close(logits_of(plain, IDS), logits_of(model, IDS), rtol=1e-3, atol=1e-3)
    assert not torch.allclose(logits_of(with_transformers(base), IDS), logits_of(model, IDS), atol=1e-2)
    held, experts = in_four_bits(model), {name for name, each in plain.named_parameters() if "experts.down" in name}
    assert {name for name in experts if "bias" not in name} <= held
    assert not any(part in name for name in held for part in ("vision", "visual", "embed_tokens", "lm_head"))


@pytest.mark.parametrize("precision", long_unless(["bf16", "fp32"], ["bf16"]))
@pytest.mark.parametrize("architecture", long_unless(["llama", "gpt2", "mixtral"], ["llama"]))
@pytest.mark.parametrize("is_fast", [True, False])
def test_the_backward_pass_keeps_no_expanded_weight(tmp_path, experiment, caplog, architecture, precision, is_fast):
    base = saved_base(tmp_path / "base", architecture, hidden_size=128, intermediate_size=128, head_dim=64)
    with Trainer(load_experiment(experiment(ROWS, base), QLORA | {"train.precision": precision})) as trainer:
        model, task, sizes = trainer.model, trainer.task, []
    assert "not checked" not in caplog.text and task.adaptations.fast_path.is_on
    task.adaptations.fast_path.is_on = is_fast

    def note(tensor):
        sizes.append(tensor.numel() if type(tensor) is torch.Tensor else 0)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), task.context.autocast():
        model.base_model(input_ids=torch.tensor([IDS]))
    assert 0 < max(sizes) < min(weight.numel() for weight in model.parameters() if expansion_of(weight))


def test_a_base_is_quantised_once_and_is_the_same_in_every_precision(tmp_path, experiment, monkeypatch):
    values, quantized, calls = experiment(ROWS), FourBits.quantized, []
    monkeypatch.setattr(FourBits, "quantized", lambda *arguments: calls.append(1) or quantized(*arguments))
    bases = []
    for precision in ("fp32", "bf16"):
        model = trained(values, QLORA | {"train.precision": precision, "output": tmp_path / precision}).model
        bases.append([values_of(weight).bfloat16() for weight in model.parameters() if expansion_of(weight)])
    torch.testing.assert_close(*bases, rtol=0, atol=0)
    printed("evaluate", tmp_path / "bf16", values["data"]["train"])
    assert len(calls) == 3 * len(bases[0]) == 3 * 14


@pytest.mark.parametrize("shape", [(5, 33), (3, 7, 11), (600, 1000)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tensor_of_any_size_has_bitsandbytes_values(shape, device):
    """A GPU must find the codes that a CPU does, since a merge quantises the base again there."""
    from bitsandbytes import functional

    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    values[0] = 0
    codes, state = functional.quantize_4bit(values, quant_type="nf4")
    numbers = state.code[torch.cat([codes >> 4, codes & 15], 1).long()].flatten()[: values.numel()]
    expected = numbers * state.absmax.repeat_interleave(64)[: values.numel()]
    assert FourBits.quantized(values, torch.device(device)).expanded(torch.float32).cpu().equal(expected.view(shape))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.dtype": "nf4"}, "model.dtype: weights in 4 bits cannot train"),
        (QLORA | {"train.shard": "node"}, "train.shard: a base in nf4 cannot be sharded"),
    ],
)
def test_keys_that_do_not_fit_four_bits_are_refused(experiment, keys, message):
    with pytest.raises(InputError, match=message):
        load_experiment(experiment(ROWS), keys)


def test_without_bitsandbytes_the_message_names_the_extra(experiment, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r'^A model in 4 bits needs an extra package.*"\.\[qlora\]"'):
        trained(experiment(ROWS), QLORA)


@long
def test_importing_bitsandbytes_asks_for_no_kernel_from_the_hub():
    script = """
import sys, types, torch
asked = []
sys.modules["kernels"] = stand_in = types.SimpleNamespace(get_kernel=lambda *names, **keys: asked.append(names))
{}
print(len(asked), sys.modules["kernels"] is stand_in)
"""
    ours = "from train_entry.models.quantized.library import import_before_peft; import_before_peft()"
    plain, guarded = (
        subprocess.run([sys.executable, "-c", script.format(line)], capture_output=True, text=True, check=True)
        for line in ("import bitsandbytes", f"{ours}; import bitsandbytes")
    )
    if plain.stdout == "0 True\n":
        pytest.skip("bitsandbytes asks for no kernel on this processor")
    assert (guarded.stdout, guarded.stderr) == ("0 True\n", "")


@long
def test_a_compiled_model_trains_alike(tmp_path, experiment):
    values = experiment(ROWS)
    train(values, QLORA)
    train(values, QLORA | {"train.compile": True, "output": tmp_path / "compiled"})
    found, expected = ([row["loss"] for row in history(tmp_path / name)] for name in ("compiled", "run"))
    assert found == pytest.approx(expected, rel=1e-4)


@long
def test_an_adapter_does_not_go_on_with_another_base_unasked(tmp_path, experiment):
    values = experiment(ROWS)
    train(values, QLORA)
    keys = {"train.init_from": tmp_path / "run", "output": tmp_path / "next"}
    with pytest.raises(
        InputError, match=r"^model\.dtype: the adapter of train\.init_from was trained on a base in nf4"
    ):
        train(values, LORA | keys)
    train(values, QLORA | keys | {"output": tmp_path / "same"})
    best = min(row["loss"] for row in history(tmp_path / "run", "val"))
    assert history(tmp_path / "same")[0]["loss"] == pytest.approx(best, rel=1e-5)
