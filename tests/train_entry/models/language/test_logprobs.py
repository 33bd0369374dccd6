"""A batch's log-probabilities, loss and gradients, against those of the stock model run on one example at a time."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.support.models.language_models import DECODERS, ENCODER_DECODERS, long_rope
from tests.support.models.stock_losses import (
    ALL_PACKED,
    LENGTHS,
    TARGET_LENGTHS,
    VOCABULARY,
    check_equals_stock,
    gradients,
    long_unless,
    model_of,
    our_logprobs,
    our_loss,
    random_tokens,
    split,
    stock_loss,
    targets_of,
)
from train_entry.models.adaptations import UNADAPTED, Adaptations, FastPath
from train_entry.models.kernels import vocabulary
from train_entry.models.kernels.onednn import onednn_types
from train_entry.models.language import cross_entropy, logprobs
from train_entry.models.language.decoder import can_pack_decoder
from train_entry.models.language.encoder_decoder import PACKED_ENCODER_DECODERS, can_pack_encoder_decoder
from train_entry.models.language.logprobs import sum_per_sequence, token_logprobs
from train_entry.models.packed_bert import attention
from train_entry.models.text.tokens import Tokens

PECULIAR = ["gemma4", "gpt_oss", "mistral3", "qwen3_5"]
PADDED_DECODERS = ["bloom", "opt", "mamba", "lfm2", "falcon_h1"]
PADDED_ENCODER_DECODERS = ["marian", "m2m_100"]


@pytest.fixture(autouse=True)
def several_groups_and_chunks(monkeypatch):
    monkeypatch.setitem(attention.MAX_PADDING, "cpu", 6)
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda vocabulary, device: 7)
    monkeypatch.setattr(vocabulary, "_VOCABULARY_BLOCK", 40)


def answers_to_prompts(model):
    """Returns the arguments of `token_logprobs` for three answers to one prompt, two to another, and one to a third."""
    groups, prompts = np.array([1, 0, 1, 2, 0, 1]), random_tokens(np.array([6, 9, 4]), common=2)
    answers = random_tokens(np.array([3, 5, 1, 4, 7, 2]))
    if model.config.is_encoder_decoder:
        return {"tokens": answers, "is_target": np.arange(22) % 5 > 0, "sources": prompts, "groups": groups}
    pairs = [(split(prompts)[group][0], answer[0]) for group, answer in zip(groups, split(answers), strict=True)]
    tokens = Tokens(torch.cat([part for pair in pairs for part in pair]), prompts.lengths[groups] + answers.lengths)
    return {"tokens": tokens, "is_target": targets_of(tokens), "groups": groups}


def stock_logprobs(model, tokens, is_target, groups, sources=None):
    """Returns each sequence's log-probabilities, from the stock model's logits for it alone."""
    found = []
    for ids, mask, group in zip(split(tokens), split(tokens, torch.from_numpy(is_target)), groups, strict=True):
        if sources:
            logits = model(input_ids=split(sources)[group], labels=ids).logits
        else:
            logits = model(input_ids=ids, use_cache=False).logits.roll(1, 1)
        found.append((logits.float().log_softmax(-1).gather(2, ids[..., None])[..., 0] * mask)[0])
    return found


def check_each_token_equals_stock(model, weights_are_given):
    """Holds the values, their sums, and the gradient under a random weight for each token."""
    stock, arguments = copy.deepcopy(model), answers_to_prompts(model)
    weights = torch.randn(len(arguments["is_target"]), generator=torch.Generator().manual_seed(0))
    weights[::4] = 0
    by_sequence = stock_logprobs(stock, **arguments)
    expected = torch.cat(by_sequence)
    found = token_logprobs(model, adaptations=UNADAPTED, **arguments, weights=weights if weights_are_given else None)
    total = found.total if weights_are_given else found.values @ weights

    torch.testing.assert_close(found.values, expected)
    sums = sum_per_sequence(found.values, arguments["tokens"])
    torch.testing.assert_close(sums, torch.stack([each.sum() for each in by_sequence]))
    torch.testing.assert_close(total, expected @ weights, atol=1e-4, rtol=0)
    expected_gradients = gradients(stock, expected @ weights / 20)
    torch.testing.assert_close(gradients(model, total / 20), expected_gradients, atol=1e-5, rtol=1e-5)
    assert max(each.abs().max() for each in expected_gradients.values()) > 1e-3


@pytest.mark.parametrize("lora", [None, {"target_modules": ["q_proj"]}])
def test_a_loss_cannot_drop_its_term_of_the_values_by_giving_weights(lora, monkeypatch):
    monkeypatch.setattr(logprobs, "CPU_PASS_TOKENS", {4: 6, 2: 6})
    tokens = random_tokens(np.array([5, 6]))
    is_target = ~np.isin(np.arange(11), tokens.starts)
    found = token_logprobs(model_of("llama", lora), tokens, is_target, UNADAPTED, weights=1.0)
    with pytest.raises(RuntimeError, match="only `total` has a gradient"):
        (found.total + found.values.square().sum()).backward()


@pytest.mark.parametrize(
    ("is_target", "groups", "message"),
    [
        ([0, 1, 1, 1], None, "first token of a sequence"),
        ([0, 1, 0], None, "one value for each token"),
        ([0, 1, 0, 1], np.array([0]), "one for each sequence"),
    ],
)
def test_targets_that_do_not_fit_the_tokens_are_refused(is_target, groups, message):
    tokens = random_tokens(np.array([2, 2]))
    with pytest.raises(ValueError, match=message):
        token_logprobs(model_of("llama"), tokens, np.array(is_target, bool), UNADAPTED, groups=groups)


def model_with_head(architecture, head):
    lora = {"target_modules": "all-linear"} if head == "frozen" else None
    return model_of(architecture, lora, tie_word_embeddings=head == "tied")


HEADS_IN_CI = [("llama", "tied"), ("gemma2", "frozen"), ("t5", "tied"), ("opt", "untied"), ("marian", "frozen")]


@pytest.mark.parametrize("weights_are_given", [False, True])
@pytest.mark.parametrize(
    ("architecture", "head"),
    [
        pytest.param(name, head, marks=() if (name, head) in HEADS_IN_CI else pytest.mark.long)
        for name in [*ALL_PACKED, *PACKED_ENCODER_DECODERS, "opt", "lfm2", *PADDED_ENCODER_DECODERS]
        for head in ("tied", "untied", "frozen")
    ],
)
def test_each_tokens_logprob_and_its_gradient_are_the_stock_models(architecture, head, weights_are_given, monkeypatch):
    monkeypatch.setattr(logprobs, "CPU_PASS_TOKENS", {4: 33, 2: 33})
    monkeypatch.setattr(logprobs, "MOST_TRAINED_SHARE_FOR_PASSES", 0.9)
    check_each_token_equals_stock(model_with_head(architecture, head), weights_are_given)


@pytest.mark.parametrize(("architecture", "rows"), [("llama", 2 + 4 + 7 + 2 + 22), ("bart", 6 + 9 + 4)])
def test_a_prompt_is_computed_once_for_all_its_answers(architecture, rows):
    """A decoder's rows are the opening of all, the rest of each prompt, and the answers."""
    model, seen = model_of(architecture), []
    first_layer = (model.get_encoder() if architecture == "bart" else model.get_decoder()).layers[0]
    first_layer.register_forward_pre_hook(lambda layer, arguments: seen.append(arguments[0].shape[1]))
    token_logprobs(model, adaptations=UNADAPTED, **answers_to_prompts(model))
    assert seen == [rows]


@pytest.mark.parametrize(
    ("head", "weights", "products"), [("frozen", None, 2), ("frozen", 1.0, 2), ("tied", 1.0, 3), ("tied", None, 4)]
)
def test_the_logits_are_computed_twice_only_for_a_trained_head_without_weights(head, weights, products):
    onednn_types()  # whose first call multiplies, and must not be counted

    def operations(is_target):
        with FlopCounterMode(display=False) as counter:
            token_logprobs(model, tokens, is_target, UNADAPTED, weights=weights).total.backward()
        return counter.get_total_flops()

    model, tokens = model_with_head("llama", head), random_tokens(LENGTHS)
    is_target = targets_of(tokens)
    of_one_product = 2 * is_target.sum() * model.config.hidden_size * VOCABULARY
    assert operations(is_target) - operations(np.zeros_like(is_target)) == products * of_one_product


@pytest.mark.parametrize("common", [0, 4], ids=["apart", "with a shared opening"])
@pytest.mark.parametrize("architecture", long_unless(ALL_PACKED, [*DECODERS, "cohere", "granite", *PECULIAR]))
def test_packed_examples_give_the_loss_and_gradients_of_each_alone(architecture, common):
    model = model_of(architecture)
    assert can_pack_decoder(model)
    check_equals_stock(model, common)


@pytest.mark.parametrize("architecture", long_unless(PACKED_ENCODER_DECODERS, ENCODER_DECODERS))
def test_packed_pairs_give_the_loss_and_gradients_of_each_alone(architecture):
    model = model_of(architecture)
    assert can_pack_encoder_decoder(model)
    check_equals_stock(model)


@pytest.mark.parametrize("architecture", long_unless(PADDED_DECODERS + PADDED_ENCODER_DECODERS, ["mamba", "marian"]))
def test_an_architecture_that_cannot_be_packed_is_padded(architecture):
    model = model_of(architecture)
    assert not can_pack_decoder(model) and not can_pack_encoder_decoder(model)
    check_equals_stock(model)


def test_a_window_that_attention_is_not_told_of_still_counts():
    check_equals_stock(model_of("smollm3", sliding_window=5, layer_types=["sliding_attention", "full_attention"]))


def test_a_head_of_an_unknown_kind_runs_inside_the_model(messages):
    stock = model_of("llama")

    class Sharpened(type(stock)):
        def forward(self, labels=None, **inputs):
            output = super().forward(**inputs)
            output.logits = output.logits * 3
            output.loss = None if labels is None else self.loss_function(output.logits, labels, VOCABULARY)
            return output

    check_equals_stock(Sharpened(stock.config))
    assert "computes all its logits" in messages.text
    check_each_token_equals_stock(Sharpened(stock.config), weights_are_given=False)


@pytest.mark.parametrize("architecture", long_unless([*ALL_PACKED, "t5"], ["gemma3"]))
def test_the_stock_path_gives_the_loss_and_gradients_of_each_alone(architecture):
    model = model_of(architecture)
    stock, batch = copy.deepcopy(model), answers_to_prompts(model)
    token_logprobs(model, adaptations=UNADAPTED, **batch)  # as a run's check does, before it gives up the fast path
    found = token_logprobs(model, adaptations=Adaptations(fast_path=FastPath(is_on=False)), **batch).values
    expected = torch.cat(stock_logprobs(stock, **batch))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(model, found.mean()), gradients(stock, expected.mean()), atol=1e-5, rtol=1e-5)


def test_gemma_3_with_its_tower_has_no_cap_on_its_logits():
    check_equals_stock(model_of("gemma3", final_logit_softcapping=1.0))


@pytest.mark.parametrize(("architecture", "kind"), [("gemma3", True), ("gemma4", "all")])
def test_a_decoder_whose_text_looks_ahead_is_not_packed(architecture, kind):
    assert not can_pack_decoder(model_of(architecture, use_bidirectional_attention=kind))


def test_long_rope_gives_each_example_the_frequencies_of_its_own_length():
    check_equals_stock(model_of("phi3", **long_rope(12)), common=3, recompute=True)
    check_each_token_equals_stock(model_of("phi3", **long_rope(12)), weights_are_given=False)
    padded = model_of("arcee", **long_rope(12))
    assert not can_pack_decoder(padded)
    check_equals_stock(padded)


@pytest.mark.parametrize(("lengths", "calls"), [([9, 4, 12], [25]), ([9, 23, 4, 13, 12], [25, 36])])
def test_long_rope_packs_the_examples_on_each_side_of_its_original_length_and_has_one_head_gradient(lengths, calls):
    model, rows, held = model_of("phi3", **long_rope(12)), [], []
    model.model.layers[0].register_forward_pre_hook(lambda layer, arguments: rows.append(arguments[0].shape[1]))
    loss = our_loss(model, random_tokens(np.array(lengths)))
    assert rows == calls
    nodes = {loss.grad_fn}
    while nodes := {each for node in nodes for each, _ in node.next_functions if each}:
        held += [each for node in nodes for each in getattr(node, "gradients", ())]
    assert len({id(each) for each in held if each.shape == model.lm_head.weight.shape}) == 1


def test_dynamic_scaling_gives_each_example_the_frequencies_of_its_own_length():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model, tokens = model_of("llama", rope_parameters=rope, max_position_embeddings=12), random_tokens(LENGTHS)
    is_target = targets_of(tokens)
    expected = [  # from a new model each, since one remembers its longest input
        stock_logprobs(copy.deepcopy(model), tokens.select(each), is_target[tokens.indices_of(each)], [0])[0]
        for each in np.arange(len(LENGTHS))[:, None]
    ]
    torch.testing.assert_close(our_logprobs(model, tokens).values, torch.cat(expected))


@pytest.mark.parametrize("architecture", long_unless(PECULIAR, ["gemma4", "qwen3_5"]))
def test_recomputed_layers_keep_the_examples_apart(architecture):
    model = model_of(architecture, {"target_modules": r".*model\.layers.*\.(q_proj|k_proj|in_proj_qkv)"})
    check_equals_stock(model, 3, recompute=True)


def test_attention_with_sinks_makes_no_scores():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            self.size = max(self.size, result.untyped_storage().nbytes() if isinstance(result, torch.Tensor) else 0)
            return result

    model, length = model_of("gpt_oss"), 200
    with Largest() as largest:
        our_loss(model, random_tokens(np.array([length]))).backward()
    of_one_head = 4 * length**2  # which is also the size of a window's mask
    assert of_one_head < largest.size < 2 * of_one_head


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "t5", "bart"])
def test_adapters_on_the_layers_and_the_head_get_the_stock_gradients(architecture, recompute, monkeypatch):
    monkeypatch.setattr(logprobs, "CPU_PASS_TOKENS", {4: 22, 2: 22})
    targets = ["q", "wo"] if architecture == "t5" else ["q_proj", "v_proj"]
    model = model_of(architecture, {"target_modules": [*targets, "lm_head"]}, tie_word_embeddings=False)
    check_equals_stock(model, 3, recompute)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5", "bart"])
def test_with_dropout_the_gradient_is_that_of_the_loss(architecture):
    """A central difference along the gradient, with the same masks on both sides."""
    lora = {"target_modules": "all-linear", "lora_dropout": 0.3} if architecture == "llama" else None
    model = model_of(architecture, lora, dropout=True)
    batch = random_tokens(LENGTHS, 3), random_tokens(TARGET_LENGTHS) if model.config.is_encoder_decoder else None

    def loss(seed=1):
        torch.manual_seed(seed)
        return our_loss(model, *batch)

    assert loss() == loss() != loss(seed=2)
    direction, weights = gradients(model, loss()), dict(model.named_parameters())
    norm, step, ends = torch.cat([each.flatten() for each in direction.values()]).norm(), 1e-3, []
    for distance in (step, -2 * step):
        for name, gradient in direction.items():
            weights[name].detach().add_(gradient / norm, alpha=distance)
        ends.append(loss().item())
    assert (ends[0] - ends[1]) / (2 * step) == pytest.approx(norm.item(), rel=0.02)


def test_label_smoothing_and_accuracy_are_torchs():
    model, sources, targets = model_of("t5"), random_tokens(LENGTHS), random_tokens(TARGET_LENGTHS)
    pairs = zip(split(sources), split(targets), strict=True)
    logits = torch.cat([model(input_ids=ids, labels=labels).logits[0] for ids, labels in pairs])
    expected = functional.cross_entropy(logits, targets.ids, reduction="sum", label_smoothing=0.2)
    found = our_loss(model, sources, targets, label_smoothing=0.2)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(model, found / 34), gradients(model, expected / 34), atol=1e-5, rtol=0)

    model, ids = model_of("llama").eval(), torch.tensor([[5]])
    with torch.no_grad():
        ids = model.generate(ids, do_sample=False, max_new_tokens=6, eos_token_id=None)[0]
        ids[-1] = (ids[-1] + 1) % VOCABULARY
        assert token_logprobs(model, Tokens(ids, np.array([7])), np.arange(7) > 0, UNADAPTED).correct == 5


@pytest.mark.parametrize(("architecture", "weights"), [("gemma2", 1.0), ("mamba", 1.0), ("t5", 1.0), ("llama", None)])
def test_only_a_chunk_of_logits_exists_at_a_time(architecture, weights):
    class Widest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            # A weight that is multiplied in is (hidden_size, vocabulary).
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,) and result.is_contiguous():
                self.rows = max(self.rows, result.numel() // VOCABULARY)
            return result

    model = model_of(architecture)
    with Widest() as widest:
        targets = random_tokens(TARGET_LENGTHS) if architecture == "t5" else None
        our_logprobs(model, random_tokens(LENGTHS), targets, weights=weights).total.backward()
    assert 0 < widest.rows <= 7


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "gpt2", "t5", "bart"])
@pytest.mark.parametrize("device", DEVICES)
def test_in_bf16_the_loss_and_gradients_are_near_those_in_fp32(device, architecture):
    """On a GPU this takes the variable-length kernel, except with Gemma's cap and T5's bias."""
    model = model_of(architecture).to(device)
    targets = random_tokens(TARGET_LENGTHS, device=device) if model.config.is_encoder_decoder else None
    batch = random_tokens(LENGTHS, 3, device), targets
    expected = stock_loss(model, *batch)
    with torch.autocast(device, torch.bfloat16):
        found = our_loss(model, *batch)
    assert found.item() == pytest.approx(expected.item(), rel=0.01)
    flat = [torch.cat([each.flatten() for each in gradients(model, loss).values()]) for loss in (found, expected)]
    assert (flat[0] - flat[1]).norm() < 0.15 * flat[1].norm()
