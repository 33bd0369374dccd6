"""The simulated GPU refuses what a real one refuses, and its stand-in for FlashAttention computes attention."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support.gpu import simulated_gpu
from tests.support.gpu.cuda_lines import cuda_lines

MIXED = "on the same device"


def on_gpu(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: x + x.to("cuda:1"),
        lambda x: x @ x.cpu(),
        lambda x: torch.tensor(1.0).add_(x.sum()),
        lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
        lambda x: torch.cat([x, torch.empty(0)]),
        lambda x: x.index_copy_(0, torch.arange(2), x.clone()),
        lambda x: torch.ones(2)[x.long() * 0],
        lambda x: x * torch.zeros_like(x, device="cpu"),
        lambda x: x * torch.tensor([x[0], x[1]]),
        lambda x: x * torch.from_numpy(np.ones(2)),
        lambda x: nn.Embedding(2, 2).cuda()(torch.arange(2)),
        lambda x: ThreadPoolExecutor().submit(torch.add, x, torch.ones(2)).result(),
    ],
)
def test_tensors_on_two_devices_do_not_mix(gpu, mix):
    with pytest.raises(RuntimeError, match=MIXED):
        mix(on_gpu(2))


def test_what_torch_allows_across_devices_works_and_results_stay_on_the_gpu(gpu):
    x = on_gpu(2)
    results = [
        *(x * torch.tensor(2.0), x[torch.arange(2)], x[[1, 0]], x.clone().copy_(torch.ones(2)), x.new_tensor([1.0])),
        *(copy.deepcopy(x), torch.as_tensor(np.ones(2), device="cuda"), torch.ones(2).to(x), x.to_sparse()),
        functional.one_hot(x.argmax(), 2),
    ]
    assert {each.device for each in results} == {torch.device("cuda:0")}
    with torch.cuda.device(1):
        assert on_gpu(1).device.index == 1
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        x.to("cuda:2")


def test_numpy_takes_only_a_copy_on_the_host_and_safetensors_makes_one(gpu):
    x = on_gpu(2)
    for convert in (torch.Tensor.numpy, np.asarray):
        with pytest.raises(TypeError, match="cuda:0"):
            convert(x)
    x.cpu().numpy()[:] = 0
    assert x.all() and safetensors.torch.load(safetensors.torch.save({"x": x}))["x"].equal(x.cpu())


class Doubling(torch.autograd.Function):
    """The backward pass is the function that it is given."""

    @staticmethod
    def forward(context, x, backward):
        context.derivative = backward
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return context.derivative(gradient), None


def test_the_backward_pass_refuses_mixes_too(gpu):
    x, passes = on_gpu(2, requires_grad=True), []
    with pytest.raises(RuntimeError, match=MIXED):
        Doubling.apply(x, lambda gradient: gradient * torch.ones(2)).sum().backward()
    (hooked := x.exp()).register_hook(lambda gradient: gradient * torch.ones(2))
    with pytest.raises(RuntimeError, match=MIXED):
        hooked.sum().backward()

    def on_the_host_when_recomputed(x):
        passes.append(x)
        return (x + torch.ones(2, device="cuda" if len(passes) == 1 else "cpu")).exp()

    with pytest.raises(RuntimeError, match=MIXED):
        checkpoint(on_the_host_when_recomputed, x, use_reentrant=False).sum().backward()
    Doubling.apply(x, torch.Tensor.cpu).sum().backward()
    with pytest.raises(RuntimeError, match="invalid gradient"):
        print(x.grad)


def test_gradients_follow_their_weights_across_devices(gpu):
    first, second = nn.Embedding(3, 2), nn.Linear(2, 2).to("cuda:1")
    second(first(torch.arange(3)).to("cuda:1"))[1:, 0].max().backward()
    assert [str(layer.weight.grad.device) for layer in (first, second)] == ["cpu", "cuda:1"]


def test_autocast_follows_the_lists_of_cuda_and_leaves_the_other_device_alone(gpu):
    layer, x = nn.Linear(4, 4).cuda(), on_gpu(2, 4)
    with torch.autocast("cuda", torch.bfloat16):
        y = layer(x)
        assert y.dtype == y.tanh().dtype == y.sum(dtype=torch.bfloat16).dtype == torch.bfloat16
        in_fp32 = y.softmax(-1), y.sum(), y.exp(), y.pow(2), functional.layer_norm(y, [4]), torch.addcmul(x, y, y)
        assert {each.dtype for each in in_fp32} == {(x.cpu() @ x.cpu().T).dtype} == {torch.float32}
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            functional.binary_cross_entropy(y.sigmoid(), y.sigmoid())
    y.sum().backward()
    assert layer.weight.grad.dtype == torch.float32
    with torch.autocast("cpu"):
        assert (layer(x).dtype, (x.cpu() @ x.cpu().T).dtype) == (torch.float32, torch.bfloat16)


def test_a_gpu_draws_from_its_own_generator(gpu):
    torch.cuda.manual_seed_all(1)
    hosts_state, first = torch.get_rng_state(), functional.dropout(on_gpu(50))
    assert torch.get_rng_state().equal(hosts_state) and not functional.dropout(on_gpu(50)).equal(first)
    torch.cuda.manual_seed_all(1)
    assert functional.dropout(on_gpu(50)).equal(first)
    with pytest.raises(RuntimeError, match="'cuda' device type for generator"):
        on_gpu(1, generator=torch.Generator())
    assert on_gpu(1, generator=torch.Generator("cuda")).is_cuda


def test_waits_and_memory_are_counted(gpu):
    x = torch.ones(256).to("cuda", non_blocking=True)
    assert (x + x).is_cuda and not gpu.waits
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (1024, 2048)
    bool(x[0]), x.tolist(), x[x > 0], torch.cuda.synchronize(), torch.tensor([1], device="cuda")
    assert gpu.waits == ["item", "copy to host", "index", "synchronize", "blocking copy to device"]


def test_a_new_interpreter_has_the_gpu_and_the_test_is_left_without_it():
    had_one, program = torch.cuda.is_available(), "import torch; print(torch.cuda.get_device_name())"
    with simulated_gpu(name="T4"):
        assert subprocess.check_output([sys.executable, "-c", program], text=True) == "T4\n"
    assert torch.cuda.is_available() == had_one and "device" not in vars(torch.Tensor)


def flash(query, key, value, cu_query=(0, 2, 6), cu_key=(0, 2, 6), longest=4, dropout=0.0, is_causal=False, **options):
    ends = [torch.tensor(each).int().cuda() if isinstance(each, tuple) else each for each in (cu_query, cu_key)]
    settings = longest, longest, dropout, is_causal, False
    return torch.ops.aten._flash_attention_forward(query, key, value, *ends, *settings, **options)[0]


def rows(count=6, heads=2, size=8, dtype=torch.float16):
    return on_gpu(count, heads, size, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize(("is_causal", "left"), [(False, None), (True, None), (True, 1)])
def test_the_kernel_gives_the_output_and_the_gradients_of_plain_attention(gpu, is_causal, left):
    inputs = rows(6, heads=4), rows(7), rows(7)
    found = flash(*inputs, cu_key=(0, 3, 7), is_causal=is_causal, scale=0.2, window_size_left=left)
    blocks = [torch.ones(2, 3), torch.ones(4, 4)]
    if is_causal:
        blocks = [block.tril(shift).triu(shift - (left or 9)) for block, shift in zip(blocks, (1, 0), strict=True)]
    mask, by_head = torch.block_diag(*blocks).bool().cuda(), [each.float().transpose(0, 1) for each in inputs]
    expected = functional.scaled_dot_product_attention(*by_head, mask, scale=0.2, enable_gqa=True).transpose(0, 1)
    weights = on_gpu(6, 4, 8)
    results = [(each.half(), *torch.autograd.grad((each * weights).sum(), inputs)) for each in (found, expected)]
    torch.testing.assert_close(*results, atol=5e-3, rtol=5e-3)


def test_the_kernel_drops_the_same_weights_in_both_passes(gpu):
    value = torch.eye(8, device="cuda").half()[:6, None].requires_grad_()  # so that the output shows the weights
    weights = flash(rows(heads=1), rows(heads=1), value, dropout=0.5)[:, 0, :6]
    weights.sum().backward()
    assert 0 < weights.count_nonzero() < 2**2 + 4**2
    torch.testing.assert_close(value.grad[:, 0, 0], weights.sum(0), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("capability", "call", "message"),
    [
        ((7, 5), lambda: flash(*[rows()] * 3), "Ampere"),
        ((8, 6), lambda: flash(*[rows(size=256)] * 3, dropout=0.1).sum().backward(), "no backward pass"),
        ((9, 0), lambda: flash(*[rows(size=264)] * 3), "head size"),
        ((9, 0), lambda: flash(*[rows(size=12)] * 3), "head size"),
        ((9, 0), lambda: flash(*[rows(dtype=torch.float32)] * 3), "only fp16 and bf16"),
        ((9, 0), lambda: flash(rows(), rows(), rows(dtype=torch.bfloat16)), "same dtype"),
        ((9, 0), lambda: flash(rows(heads=3), rows(), rows()), "must divide"),
        ((9, 0), lambda: flash(*[rows(size=16)[..., ::2]] * 3), "contiguous last dimension"),
        ((9, 0), lambda: flash(*[rows(size=12)[..., :8]] * 3), "misaligned"),
        ((9, 0), lambda: flash(*[rows()] * 3, cu_key=torch.tensor([0, 2, 6]).cuda()), "int32"),
        ((9, 0), lambda: flash(*[rows()] * 3, cu_key=torch.tensor([0, 2, 6]).int()), MIXED),
        ((9, 0), lambda: flash(*[rows()] * 3, cu_key=(0, 2, 5)), "all the rows"),
        ((9, 0), lambda: flash(*[rows()] * 3, longest=3), "max_seqlen"),
    ],
)
def test_the_kernel_refuses_what_flash_attention_refuses(capability, call, message):
    with simulated_gpu(capability=capability), pytest.raises(RuntimeError, match=message):
        call()


def test_the_lines_that_only_cuda_reaches_are_found():
    source = """
def step(x, device):
    if x.is_cuda and x.ndim:
        helper(x)  # found
    elif device.type == "cpu" or x.ndim:
        shared(x)
    else:
        shared(x)  # found
    if x.is_cpu and x.ndim:
        return 0
    torch.cuda.synchronize()  # found
    if device.type != "cuda":
        return 1
    return 2  # found
def helper(x):
    return x  # found
def shared(x):
    return x
"""
    expected = [number for number, line in enumerate(source.splitlines(), start=1) if line.endswith("found")]
    assert cuda_lines({"a.py": source, "b.py": "x = 1"}) == {"a.py": expected}
