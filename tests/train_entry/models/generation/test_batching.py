"""Continuous batching: its logits against the stock model's on one whole text at a time, and the work that it does."""

import contextlib
import copy

import numpy as np
import peft
import pytest
import torch

from tests.support.gpu import simulated_gpu
from tests.support.models.language_models import language_model
from train_entry.models.adaptations import STOCK, UNADAPTED, Adaptations
from train_entry.models.generation import attention, batching, sparse_attention
from train_entry.models.generation.batching import Scheduler
from train_entry.models.generation.generate import Generator
from train_entry.models.generation.keys import Generation
from train_entry.models.generation.passes import can_use_cache, next_logits
from train_entry.models.generation.rows import Row
from train_entry.models.generation.settings import generation_settings
from train_entry.models.kernels.packing import prepare_for_inference
from train_entry.models.language.decoder import PACKED_DECODERS, PACKED_MULTIMODAL
from train_entry.models.language.encoder_decoder import PACKED_ENCODER_DECODERS
from train_entry.models.text.tokens import Tokens
from train_entry.models.trial import trial_loss

VOCABULARY = 40
FAMILIES = [name for name in (*PACKED_DECODERS, *PACKED_MULTIMODAL, *PACKED_ENCODER_DECODERS) if "qwen3_5" not in name]
IN_CI = {"cpu": ["llama", "gemma2", "gemma4_text", "gpt_oss", "t5", "bart"], "cuda": ["gemma2", "gpt_oss", "t5"]}
SYSTEM = [7, 3, 9, 12, 5, 30, 8]
# Twins, a prompt that opens another, prompts that part at several points, and two that have nothing in common.
ENDINGS = [[4, 6], [4, 6], [4, 6, 11, 21, 13, 3, 17, 9], [4, 19, 8], [], [25, 6, 6, 14, 33]]
PROMPTS = [*(SYSTEM + ending for ending in ENDINGS), [35], [36, 5, 9, 4]]


def model_of(architecture):
    model = language_model(architecture, VOCABULARY).eval()
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name or "sinks" in name:
            weight.detach().add_(torch.randn_like(weight), alpha=0.3)
    return model


def available(device):
    return simulated_gpu() if device == "cuda" else contextlib.nullcontext()


def cached_logits(model, rows, budget, pass_tokens):
    """Returns each row's logits at each of its new tokens, which are random."""
    scheduler, found, random = Scheduler(rows, budget, pass_tokens), {row: [] for row in rows}, np.random.default_rng(0)
    while chunks := scheduler.next_pass():
        ready, logits = next_logits(model, scheduler.cache, chunks)
        for index, row in enumerate(ready):
            found[row].append(logits[index].float().cpu())
            row.new.append(int(random.integers(3, VOCABULARY)))
        scheduler.finish([row for row in ready if len(row.new) == row.most])
    return [torch.stack(found[row]) for row in rows]


def stock_logits(model, row):
    history = torch.from_numpy(row.history()[None, :-1])
    if model.config.is_encoder_decoder:
        return model(input_ids=torch.from_numpy(row.prompt[None]), decoder_input_ids=history).logits[0]
    return model(input_ids=history, use_cache=False).logits[0, len(row.prompt) - 1 :]


def rows_for(model):
    start = 2 if model.config.is_encoder_decoder else None
    return [Row(np.array(prompt), 0, 0, 1 + 3 * (index % 4), start) for index, prompt in enumerate(PROMPTS)]


@pytest.fixture(autouse=True)
def strict_sparse_attention(monkeypatch):
    """Has short prompts take the ways of long ones, fills unwritten slots with NaN, and checks each sparse pattern."""
    make, new_empty = torch.sparse_csr_tensor, torch.Tensor.new_empty
    monkeypatch.setattr(sparse_attention, "_LEAST_COMMON_SCORES", 8)
    monkeypatch.setattr(attention, "_MOST_PADDED_SLOTS", 12)
    monkeypatch.setattr(attention, "_FEW_QUERIES", 4)
    monkeypatch.setattr(torch, "sparse_csr_tensor", lambda *parts, **_: make(*parts, check_invariants=True))

    def with_nan(*arguments, **keywords):
        tensor = new_empty(*arguments, **keywords)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", with_nan)


@pytest.mark.parametrize(
    ("device", "architecture"),
    [
        pytest.param(device, name, marks=() if name in in_ci else pytest.mark.long)
        for device, in_ci in IN_CI.items()
        for name in FAMILIES
    ],
)
@torch.no_grad()
def test_the_logits_are_those_of_the_stock_model(device, architecture):
    """With 45 slots, rows wait for others to end, and with 6 tokens in a pass, a prompt takes several."""
    model = model_of(architecture)
    model.set_attn_implementation("eager")  # which alone has Gemma 2's cap
    assert can_use_cache(model, UNADAPTED)
    for budget, pass_tokens in [(45, 6), (1000, 1000)][: 1 if device == "cuda" else 2]:
        rows = rows_for(model)
        with available(device):
            found = cached_logits(copy.deepcopy(model).to(device), rows, budget, pass_tokens)
        for row, logits in zip(rows, found, strict=True):
            torch.testing.assert_close(logits, stock_logits(model, row), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["autocast", pytest.param("weights", marks=pytest.mark.long)])
@pytest.mark.parametrize("architecture", ["llama", pytest.param("t5", marks=pytest.mark.long)])
@torch.no_grad()
def test_in_16_bits_the_logits_are_as_near_as_the_stock_models(device, kind, architecture):
    model = model_of(architecture)
    rows, dtype = rows_for(model), torch.bfloat16 if kind == "weights" else torch.float32
    with available(device), torch.autocast(device, torch.bfloat16, enabled=kind == "autocast"):
        found = torch.cat(cached_logits(copy.deepcopy(model).to(device, dtype), rows, 1000, 1000))
    exact = torch.cat([stock_logits(model, row) for row in rows])
    with torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast"):
        rounded = torch.cat([stock_logits(model.to(dtype), row) for row in rows])
    assert 0 < (found - exact).norm() < 2 * (rounded - exact).norm()


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=() if name in ("qwen2", "gemma2") else pytest.mark.long) for name in FAMILIES],
)
@torch.no_grad()
def test_packed_weights_give_the_logits_of_the_stock_model(architecture, all_through_onednn):
    """Some passes have 9 rows, which oneDNN gets padded."""
    model = model_of(architecture)
    model.set_attn_implementation("eager")
    packed, rows = copy.deepcopy(model), rows_for(model)
    prepare_for_inference(packed, UNADAPTED, None)
    assert architecture == "gpt2" or any(weight.is_mkldnn for weight in packed.parameters())
    for row, logits in zip(rows, cached_logits(packed, rows, 1000, 9), strict=True):
        torch.testing.assert_close(logits, stock_logits(model, row), atol=2e-4, rtol=1e-4)


def test_no_slot_is_overwritten_while_a_row_needs_it():
    """A model's stand-in writes each token's whole prefix into its slot."""
    random = np.random.default_rng(0)
    for _ in range(60):
        lengths, budget = random.integers(1, 9, random.integers(1, 12)), random.integers(1, 50)
        rows = [Row(random.integers(2, size=length), 0, 0, int(random.integers(1, 6))) for length in lengths]
        scheduler, written = Scheduler(rows, budget, random.integers(1, 12)), {}
        assert scheduler.cache.capacity <= max(budget, *(len(row.prompt) + row.most for row in rows))
        while chunks := scheduler.next_pass():
            for row, end in chunks:
                written |= {row.slots[at]: list(row.history()[: at + 1]) for at in range(row.cached, end)}
            for row, end in chunks:
                assert [written[slot] for slot in row.slots[:end]] == [list(row.history()[: n + 1]) for n in range(end)]
                row.cached = end
                row.new += [int(random.integers(2))] * int(end == row.length)
            scheduler.finish([row for row, _ in chunks if len(row.new) == row.most])
        assert all(len(row.new) == row.most for row in rows)
        assert scheduler.cache.free == scheduler.cache.capacity


def generate(model, prompts, keys, device="cpu", **options):
    """Returns the new ids, and the number of tokens in each forward pass."""
    settings, passes = generation_settings(model, Generation(**keys), [2]), []
    ids = np.concatenate(prompts)
    tokens = Tokens(torch.from_numpy(ids).to(device), np.array(list(map(len, prompts))), host_ids=ids)
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel())):
        found = Generator(model, None, settings, **options).generate(tokens, range(len(prompts)))
    return [each.ids for each in found], passes


def test_samples_compute_their_prompt_once_and_all_prompts_their_system_prompt():
    prompts = [SYSTEM + ending for _ in range(4) for ending in ([4, 6, 9], [5, 6, 9])]
    keys = {"do_sample": True, "max_new_tokens": 3, "min_new_tokens": 3}
    # Without sharing, the budget would hold three of the eight rows.
    ids, passes = generate(model_of("llama"), prompts, keys, token_budget=40)
    assert passes == [len(SYSTEM) + 2 * 2 + 8, 8, 8]
    assert len(set(map(tuple, ids))) > 2


def test_short_rows_are_not_padded_to_a_long_one(monkeypatch):
    groups = []

    def recording(slots, *others):
        groups.append(list(map(len, slots)))
        return sparse_attention.SparseAttention(slots, *others)

    monkeypatch.setattr(attention, "SparseAttention", recording)
    generate(model_of("llama"), [[3, 3], [4] * 30, [5] * 3], {"max_new_tokens": 2, "min_new_tokens": 2})
    assert groups == [[31], [4, 3]]


def test_the_next_prompt_takes_the_place_of_a_row_that_has_ended(monkeypatch):
    monkeypatch.setattr(batching, "MOST_ROWS", 2)
    # Each has room for one new token, but the first for six.
    ids, passes = generate(model_of("llama"), [[3], [4] * 6, [5] * 6, [6] * 6], {"max_length": 7, "min_length": 7})
    assert list(map(len, ids)) == [6, 1, 1, 1]
    assert passes == [7, 7, 7, 1, 1, 1]


@pytest.mark.parametrize(
    ("architecture", "keys", "adaptations", "is_continuous"),
    [
        ("llama", {"num_beams": 1, "use_cache": True, "repetition_penalty": 2.0}, UNADAPTED, True),
        ("llama", {}, STOCK, False),
        ("llama", {}, Adaptations(has_device_map=True), False),
        ("llama", {"use_cache": False}, UNADAPTED, False),
        ("opt", {}, UNADAPTED, False),
    ],
)
def test_other_models_and_keys_and_the_stock_path_take_generate(architecture, keys, adaptations, is_continuous):
    _, passes = generate(
        model_of(architecture), [[3], [4, 5, 6]], keys | {"max_new_tokens": 1}, adaptations=adaptations
    )
    assert passes == [4 if is_continuous else 6]


def test_an_adapter_counts_with_the_weights_that_it_has_at_each_call():
    model, keys = model_of("llama"), {"max_new_tokens": 6, "min_new_tokens": 6}
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules="all-linear"), model).eval()
    before, _ = generate(model, PROMPTS[2:4], keys)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.detach().normal_()
    expected = [model.generate(torch.tensor([ids]), **keys)[0, len(ids) :].tolist() for ids in PROMPTS[2:4]]
    assert generate(model, PROMPTS[2:4], keys)[0] == expected != before


def test_a_gpu_draws_the_samples_of_a_cpu_and_the_host_waits_once_for_each_token():
    keys = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "max_new_tokens": 4, "min_new_tokens": 4}
    model = model_of("llama")
    expected, _ = generate(model, PROMPTS, keys)
    with simulated_gpu() as gpu:
        model, waits = model.to("cuda"), []
        found, _ = generate(model, PROMPTS, keys, "cuda", on_token=lambda: waits.append(len(gpu.waits)))
    assert found == expected
    assert np.diff(waits).tolist() == [1, 1, 1]


@pytest.mark.long
@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_runs_check_finds_no_fault_in_a_sound_cache(architecture):
    model, ids = model_of(architecture), torch.tensor([each for prompt in PROMPTS[:4] for each in prompt])
    model.set_attn_implementation("eager")
    tokens = Tokens(ids, np.array(list(map(len, PROMPTS[:4]))))
    fast, stock = (trial_loss(model, tokens, each, writes_text=True)().item() for each in (UNADAPTED, STOCK))
    assert fast == pytest.approx(stock, rel=1e-5)
