"""Under autocast, the experts of a mixture compute in 16 bits, and keep their weights and gradients in 32."""

# ruff: noqa: F811

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.models.language_models import language_model, tiny_language_model
from tests.support.tasks.decoders import decoder, experiment  # noqa: F401
from tests.support.training import train
from train_entry.context import Context
from train_entry.distributed.autocasting import prepare_for_autocast
from train_entry.models.pipeline import compile_blocks

long = pytest.mark.long
MIXTURES = {"mixtral": {}, "qwen3_moe": {}, "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2}}
IDS = torch.arange(5, 45).view(2, 20)


class Operations(TorchDispatchMode):
    """Records the types of the grouped products' operands, and counts the casts of stacked weights."""

    def __init__(self):
        super().__init__()
        self.grouped_types, self.casts = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._grouped_mm.default:
            self.grouped_types |= {args[0].dtype, args[1].dtype}
        is_cast = func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to)
        self.casts += is_cast and isinstance(args[0], torch.nn.Parameter) and args[0].ndim == 3
        return func(*args, **kwargs or {})


def gradients(model, precision, batches=(IDS,)):
    with Context(precision=precision).autocast():
        with torch.no_grad():
            model(IDS)
        loss = sum(model(ids, labels=ids).loss for ids in batches)
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [("gpt_oss", "bf16"), ("mixtral", "fp16"), ("mixtral", "bf16"), ("qwen3_moe", "bf16")],
)
def test_the_gradients_are_those_of_experts_that_are_stored_in_16_bits(architecture, precision):
    model, dtype = language_model(architecture, **MIXTURES[architecture]), Context(precision=precision).autocast_dtype
    stock = copy.deepcopy(model)
    for weight in stock.parameters():
        if weight.ndim == 3:
            weight.data = weight.data.to(dtype)
    prepare_for_autocast(model)
    with Operations() as seen:
        found = gradients(model, precision, IDS[:, None])
    assert seen.grouped_types == {dtype}
    assert seen.casts == 4  # two stacks in each of two layers, for all three passes
    for name, expected in gradients(stock, precision, IDS[:, None]).items():
        assert found[name].dtype == torch.float32 and torch.equal(found[name], expected.float()), name


def test_without_autocast_the_model_is_the_stock_one():
    model, stock = language_model("mixtral"), language_model("mixtral")
    prepare_for_autocast(model)
    torch.testing.assert_close(gradients(model, "fp32"), gradients(stock, "fp32"), atol=0, rtol=0)


def test_experts_of_a_size_that_the_grouped_product_refuses_train_too():
    model, stock = (language_model("mixtral", intermediate_size=12, num_local_experts=2) for _ in range(2))
    prepare_for_autocast(model)
    found, expected = gradients(model, "bf16"), gradients(stock, "fp32")
    for name in expected:
        assert (found[name] - expected[name]).norm() < 0.1 * expected[name].norm()


@pytest.mark.parametrize("recomputes", [True, pytest.param(False, marks=long)])
def test_a_run_trains_validates_and_generates_with_experts_in_bf16(tmp_path, experiment, recomputes):
    values = experiment(
        [{"prompt": "the cat", "completion": "runs"}] * 2, tiny_language_model(tmp_path / "m", "mixtral")
    )
    keys = {"train.precision": "bf16", "train.gradient_checkpointing": recomputes, "train.max_steps": 1}
    with Operations() as seen:
        train(values, keys | {"validation.examples": 1, "model.generation.max_new_tokens": 3})
    assert seen.grouped_types == {torch.bfloat16}


@long
def test_compiled_blocks_give_the_same_gradients_and_keep_their_weights():
    model, uncompiled = (language_model("mixtral", num_local_experts=2) for _ in range(2))
    for each in (model, uncompiled):
        prepare_for_autocast(each)
    compile_blocks(model, torch.device("cpu"))
    found, expected = gradients(model, "bf16"), gradients(uncompiled, "bf16")
    assert all(weight.dtype == torch.float32 and weight.is_leaf for weight in model.parameters())
    for name in expected:
        assert (found[name] - expected[name]).norm() < 0.1 * expected[name].norm()
