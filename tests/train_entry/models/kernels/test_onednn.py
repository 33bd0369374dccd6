"""Which products go to oneDNN, how many shapes it meets, and what the user's process keeps."""

import copy
import io
import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.models.language_models import language_model
from train_entry.models.adaptations import FastPath
from train_entry.models.kernels import onednn, products
from train_entry.models.kernels.modules import use_kernels

FP32, BF16 = torch.float32, torch.bfloat16
on_amd = pytest.mark.skipif(FP32 not in onednn.onednn_types(), reason="this CPU multiplies in fp32 with MKL")


class Products(TorchDispatchMode):
    """Records the shapes of each matrix product, and whether it went to oneDNN."""

    def __init__(self):
        super().__init__()
        self.shapes, self.switches = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "mkldnn":
            self.shapes.add(tuple(each.shape for each in args[:2]))
            self.switches.add(True)
        elif "mm" in func.overloadpacket.__name__:
            self.shapes.add(tuple(each.shape for each in args[-2:]))
            self.switches.add(torch.backends.mkldnn.matmul.fp32_precision == "bf16")
        return func(*args, **kwargs or {})


def layer(*sizes):
    torch.manual_seed(0)
    use_kernels(module := nn.Linear(*sizes), FastPath())
    return module


@pytest.mark.parametrize(
    ("vendor", "flags", "capability", "keeps_bits", "expected"),
    [
        ("AuthenticAMD", "avx512f avx512_bf16", "AVX512", True, {FP32, BF16}),
        ("AuthenticAMD", "avx512f avx512_bf16", "AVX512", False, {BF16}),
        ("AuthenticAMD", "avx512f avx512_bf16 amx_bf16", "AVX512", True, {BF16}),
        ("AuthenticAMD", "avx2", "AVX2", True, set()),
        ("GenuineIntel", "avx512f avx512_bf16 amx_bf16", "AVX512", False, {BF16}),
        ("GenuineIntel", "avx512f", "AVX512", True, set()),
    ],
)
def test_the_library_follows_the_kind_of_cpu(vendor, flags, capability, keeps_bits, expected, tmp_path, monkeypatch):
    (cpuinfo := tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\nflags\t\t: fpu {flags}\n\nprocessor\t: 1\n")
    monkeypatch.setattr(onednn, "_CPUINFO", cpuinfo)
    monkeypatch.setattr(onednn, "_keeps_32_bits", lambda: keeps_bits)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert onednn.onednn_types.__wrapped__() == expected


def test_a_library_that_rounds_to_bf16_is_found_out(monkeypatch):
    monkeypatch.setattr(torch, "mm", lambda left, right, out: (left.bfloat16() @ right.bfloat16()).float())
    assert not onednn._keeps_32_bits()


@pytest.mark.parametrize(("rows", "sizes"), [(1, (384, 384)), (333, (384, 1536)), (700, (3072, 16))])
def test_each_product_of_a_layer_has_the_precision_of_fp32(rows, sizes):
    module, inputs = layer(*sizes), torch.randn(rows, sizes[0], requires_grad=True)
    direction = torch.randn(rows, sizes[1])
    found = module(inputs), *torch.autograd.grad(module(inputs), [inputs, *module.parameters()], direction)
    x, weight, bias, grad = (each.detach().double() for each in (inputs, *module.parameters(), direction))
    for ours, exact in zip(found, (x @ weight.T + bias, grad @ weight, grad.T @ x, grad.sum(0)), strict=True):
        assert (ours - exact).norm() < 2e-6 * exact.norm()


def test_rows_are_padded_by_little_and_to_few_counts():
    rows = torch.arange(1, 20_000)
    padded = torch.tensor([onednn.padded_row_count(count) for count in rows.tolist()])
    assert (padded >= rows).all() and (padded <= (rows * 1.125).clamp(min=rows + 3)).all()
    assert len(padded[512:1024].unique()) == 16 and (padded[512:] <= rows[512:] * 1.0625).all()
    assert all(onednn.padded_row_count(count) == count for count in padded.unique().tolist())


def test_batches_of_32_sizes_give_a_layer_three_shapes_to_plan(all_through_onednn):
    module = layer(16, 24)
    with Products() as seen:
        for rows in range(993, 1025):
            module(torch.ones(rows, 16, requires_grad=True)).sum().backward()
    assert len(seen.shapes) == 3


@on_amd
def test_large_products_go_to_onednn_unless_torch_has_it_turned_off(monkeypatch):
    def switches(*sizes):
        with Products() as seen:
            layer(*sizes)(torch.ones(8, sizes[0], requires_grad=True)).sum().backward()
        return seen.switches

    assert switches(384, 384) == {True} and switches(16, 16) == {False}
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert switches(384, 384) == {False}


@pytest.mark.parametrize(("own", "inherited"), [("none", "none"), ("ieee", "none"), ("none", "ieee")])
def test_torchs_switch_is_left_as_it_was_after_an_error_too(own, inherited):
    backends = torch.backends
    try:
        backends.mkldnn.matmul.fp32_precision, backends.fp32_precision = own, inherited
        with pytest.raises(RuntimeError), onednn._fp32_through_onednn():
            products.weight_gradient(torch.ones(2, 3), torch.ones(5, 7))
        backends.fp32_precision = "none"
        assert backends.mkldnn.matmul.fp32_precision == own
    finally:
        backends.mkldnn.matmul.fp32_precision = backends.fp32_precision = "none"


def test_threads_that_multiply_at_once_leave_torchs_switch_as_it_was():
    """The second thread wants to enter while the first is inside, and would leave after it."""
    has_entered, may_leave = threading.Event(), threading.Event()

    def second():
        with onednn._fp32_through_onednn():
            has_entered.set()
            may_leave.wait()

    with onednn._fp32_through_onednn():
        (thread := threading.Thread(target=second)).start()
        has_entered.wait(0.1)
    may_leave.set()
    thread.join()
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_a_model_may_change_a_layers_output_in_place(all_through_onednn):
    module, inputs = layer(16, 24), torch.randn(3, 11, 16)
    module(inputs).relu_().sum().backward()
    is_positive = nn.functional.linear(inputs, module.weight, module.bias).flatten(0, 1) > 0
    torch.testing.assert_close(module.weight.grad, is_positive.float().T @ inputs.flatten(0, 1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_model_with_kernels_can_be_pickled_traced_and_transformed(all_through_onednn):
    stock, inputs = language_model("llama").model.layers[0].mlp, torch.randn(2, 11, 16)
    use_kernels(module := copy.deepcopy(stock), FastPath())
    torch.save(module, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for function in (loaded, torch.jit.trace(module, inputs[:1]), torch.func.vmap(module)):
        torch.testing.assert_close(function(inputs), stock(inputs))
