"""Which attention kernel a packed batch takes on the simulated GPU, and what it gives."""

import copy

import numpy as np
import pytest
import torch

from tests.support.gpu import simulated_gpu
from tests.support.models.language_models import language_model, long_rope
from train_entry.models.adaptations import UNADAPTED
from train_entry.models.flash_attention import Borders, flash_attention
from train_entry.models.language import cross_entropy
from train_entry.models.language.logprobs import token_logprobs
from train_entry.models.packed_bert.attention import PackedAttention
from train_entry.models.text.tokens import Tokens

LENGTHS = np.array([9, 14, 1, 6])
H100, A100, L4, T4, RTX_5090 = (9, 0), (8, 0), (8, 9), (7, 5), (12, 0)
FORWARD, BACKWARD = "_flash_attention_forward", "_flash_attention_backward"


def random_inputs(size, heads=(2, 2, 2)):
    torch.manual_seed(0)
    return [torch.randn(LENGTHS.sum(), count, size).half() for count in heads]


def by_formula(query, key, value, is_causal=False, window=None, sinks=None, scale=None):
    """The textbook formula over the whole batch, with a mask that keeps each token within its sequence."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    sequence, place = torch.from_numpy(np.repeat(np.arange(len(LENGTHS)), LENGTHS)), torch.arange(LENGTHS.sum())
    allowed, behind = sequence[:, None] == sequence, place[:, None] - place
    if is_causal:
        allowed &= (behind >= 0) & (behind < (window or len(place)))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[2] ** -0.5)
    scores = scores.masked_fill(~allowed, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(place), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(place)], value)


def output_and_gradients(attend, inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    output = attend(*inputs)
    return [each.float().cpu() for each in (output, *torch.autograd.grad(output.sin().sum(), inputs))]


@pytest.mark.parametrize(
    ("capability", "size", "dropout", "takes_kernel"),
    [
        (H100, 256, 1e-9, True),
        (A100, 224, 0.0, True),
        (L4, 256, 0.0, True),
        (L4, 192, 1e-9, True),
        (L4, 256, 1e-9, False),
        (RTX_5090, 224, 0.0, False),
        (H100, 512, 0.0, False),
        (H100, 12, 0.0, False),
        (T4, 64, 0.0, False),
    ],
)
def test_a_head_takes_the_kernel_where_the_gpu_can_train_it(capability, size, dropout, takes_kernel):
    inputs = random_inputs(size)
    expected = output_and_gradients(by_formula, [each.float() for each in inputs])
    with simulated_gpu(capability=capability) as gpu:
        attention = PackedAttention(LENGTHS, torch.device("cuda", 0))
        on_gpu = [each.cuda() for each in inputs]
        found = output_and_gradients(lambda *inputs: attention(*inputs, torch.nn.Dropout(dropout)), on_gpu)
    assert gpu.operators[FORWARD] == gpu.operators[BACKWARD] == takes_kernel
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0.01)


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    if request.param == "simulated":
        request.getfixturevalue("gpu")
    elif torch.cuda.get_device_capability() < A100:
        pytest.skip("this GPU has no FlashAttention")


def with_sinks(query, key, value, sinks, dropout=0.0, **options):
    borders = Borders.from_lengths(LENGTHS, query.device)
    return flash_attention(query, key, value, borders, borders, dropout, is_causal=True, sinks=sinks, **options)


@pytest.mark.parametrize("window", [None, 4])
def test_sinks_and_their_gradients_follow_the_formula(any_gpu, window):
    inputs, options = [*random_inputs(64, (4, 2, 2)), torch.tensor([-1.0, 0.5, 2.0, 4.0])], {"window": window}
    found = output_and_gradients(lambda *each: with_sinks(*each, scale=0.2, **options), [x.cuda() for x in inputs])
    expected = output_and_gradients(
        lambda *each: by_formula(*each[:3], True, sinks=each[3], scale=0.2, **options), [x.float() for x in inputs]
    )
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0.01)


def test_with_dropout_the_gradient_of_the_sinks_is_that_of_the_output(any_gpu):
    """A central difference, with the same masks on both sides."""
    inputs = [each.cuda() for each in random_inputs(64)]

    def loss(sinks):
        torch.manual_seed(1)
        return with_sinks(*inputs, sinks, dropout=0.3).float().square().sum()

    sinks, step = torch.ones(2, device="cuda", requires_grad=True), 0.05
    (gradient,) = torch.autograd.grad(loss(sinks), sinks)
    assert gradient.sum().item() == pytest.approx((loss(sinks + step) - loss(sinks - step)).item() / step / 2, rel=0.01)


def loss_of(model, lengths=LENGTHS):
    """Returns a loss on the model's device, with no wait for it. All sequences begin with the same two tokens."""
    ids = np.random.default_rng(0).integers(3, 100, lengths.sum())
    starts = lengths.cumsum() - lengths
    ids[starts], ids[starts[lengths > 1] + 1] = 1, 7
    tokens = Tokens(torch.from_numpy(ids).to(model.device, non_blocking=True), lengths, host_ids=ids)
    sources = tokens if model.config.is_encoder_decoder else None
    return token_logprobs(model, tokens, ids != 1, UNADAPTED, sources=sources, weights=1.0).total


def flat_gradient(model, loss):
    weights = list(model.parameters())
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights, materialize_grads=True)])


@pytest.mark.parametrize(
    ("architecture", "config", "calls"),
    [
        ("gpt_oss", {}, 2),
        ("gpt_oss", {"head_dim": 12}, 0),
        ("qwen3_5", {}, 1),
        pytest.param("bart", {"dropout": 0.0}, 6, marks=pytest.mark.long),
        pytest.param("gemma3", {"head_dim": 256}, 2, marks=pytest.mark.long),
        pytest.param("gemma4", {"head_dim": 256, "global_head_dim": 512}, 2, marks=pytest.mark.long),
        pytest.param("gemma2", {}, 0, marks=pytest.mark.long),
        pytest.param("t5", {"dropout_rate": 0.0}, 2, marks=pytest.mark.long),
        pytest.param("mistral3", {}, 2, marks=pytest.mark.long),
        pytest.param("olmo3", {}, 2, marks=pytest.mark.long),
        pytest.param("phi3", long_rope(10), 4, marks=pytest.mark.long),
    ],
)
def test_a_pass_takes_the_kernel_and_never_waits_for_the_gpu(architecture, config, calls, monkeypatch):
    """The reference is the pass on CPU in fp32, which other tests hold to the stock model."""
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda vocabulary, device: 7)
    model, lengths = language_model(architecture, 101, initializer_range=0.05, **config), LENGTHS + 2
    on_cpu = copy.deepcopy(model)
    expected = flat_gradient(on_cpu, loss_of(on_cpu, lengths))
    with simulated_gpu() as gpu:
        model.cuda()
        if architecture == "phi3":  # transformers moves its second set of frequencies at their first use
            loss_of(model, lengths)
        gpu.waits.clear()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model, lengths)
        found = flat_gradient(model, loss)
        assert not gpu.waits
        assert (found.cpu() - expected).norm() < 0.1 * expected.norm()
    assert gpu.operators[FORWARD] == gpu.operators[BACKWARD] == calls


def test_examples_of_one_token_do_not_take_the_kernels_branch_for_decoding(gpu):
    with torch.autocast("cuda", torch.bfloat16):
        assert loss_of(language_model("llama").cuda(), np.array([1, 1])) == 0
    assert not gpu.operators[FORWARD]
