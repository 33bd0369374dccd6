"""Compares a language model's loss and gradients with those of the stock model, run on one example at a time."""

import copy

import numpy as np
import peft
import pytest
import torch

from tests.support.models.language_models import language_model
from train_entry.models.adaptations import UNADAPTED, FastPath
from train_entry.models.kernels.modules import use_kernels
from train_entry.models.language.attention import same_attention_when_recomputing
from train_entry.models.language.decoder import PACKED_DECODERS, PACKED_MULTIMODAL
from train_entry.models.language.logprobs import token_logprobs
from train_entry.models.text.tokens import Tokens

LENGTHS, TARGET_LENGTHS = np.array([9, 23, 4, 17, 12]), np.array([7, 2, 15, 1, 9])
VOCABULARY = 101
ALL_PACKED = [*PACKED_DECODERS, *PACKED_MULTIMODAL]


def long_unless(names, in_ci):
    return [pytest.param(name, marks=() if name in in_ci else pytest.mark.long) for name in names]


def model_of(architecture, lora=None, dropout=False, **config):
    """Returns a model in training mode whose norms and adapters are not at their neutral first values."""
    model = language_model(architecture, VOCABULARY, **config)
    if lora:
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=6, **lora), model)
    for name, weight in model.named_parameters():
        if "norm" in name or "lora_B" in name or "bias" in name:
            weight.detach().add_(torch.randn_like(weight), alpha=0.1)
        if name.endswith("A_log"):  # so that linear attention's state outlasts an example
            weight.detach().uniform_(-5, -2)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    for module in model.modules() if not dropout else ():
        for name, value in vars(module).items():
            if (name == "p" or "drop" in name) and type(value) is float:
                setattr(module, name, 0.0)
    return model.train()


def random_tokens(lengths, common=0, device="cpu"):
    """The sequences begin with the same `common` tokens."""
    generator = torch.Generator().manual_seed(int(lengths.sum()))
    opening = torch.randint(3, VOCABULARY, (common,), generator=generator)
    rests = [torch.randint(3, VOCABULARY, (length - common,), generator=generator) for length in lengths]
    return Tokens(torch.cat([part for rest in rests for part in (opening, rest)]).to(device), lengths)


def targets_of(tokens):
    is_target = np.random.default_rng(0).random(len(tokens.ids)) < 0.7
    is_target[tokens.starts] = False
    is_target[tokens.starts + 1] = True
    return is_target


def split(tokens, values=None):
    return [each[None] for each in (tokens.ids if values is None else values).split(tokens.lengths.tolist())]


def stock_loss(model, tokens, targets=None):
    """Returns the sum of the model's own loss over the examples, each run alone."""
    if targets is not None:
        pairs = zip(split(tokens), split(targets), strict=True)
        return sum(model(input_ids=ids, labels=labels).loss * labels.numel() for ids, labels in pairs)
    labels = tokens.ids.where(torch.from_numpy(targets_of(tokens)).to(tokens.ids.device), -100)
    pairs = zip(split(tokens), split(tokens, labels), strict=True)
    return sum(model(input_ids=ids, labels=own, use_cache=False).loss * (own >= 0).sum() for ids, own in pairs)


def our_logprobs(model, tokens, targets=None, **options):
    if targets is not None:
        return token_logprobs(model, targets, np.ones(len(targets.ids), bool), UNADAPTED, sources=tokens, **options)
    return token_logprobs(model, tokens, targets_of(tokens), UNADAPTED, **options)


def our_loss(model, tokens, targets=None, **options):
    return -our_logprobs(model, tokens, targets, weights=1.0, **options).total


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: torch.zeros_like(each) if each.grad is None else each.grad.clone() for name, each in trained.items()}


def check_equals_stock(model, common=0, recompute=False, tolerance=1e-5):
    stock, device = copy.deepcopy(model), model.device
    use_kernels(model, FastPath())
    tokens = random_tokens(LENGTHS, common, device)
    targets = random_tokens(TARGET_LENGTHS, device=device) if model.config.is_encoder_decoder else None
    count = len(targets.ids) if targets else targets_of(tokens).sum()
    if recompute:
        options = {"use_reentrant": False, "context_fn": same_attention_when_recomputing(model)}
        model.activation_checkpointing_enable(options)
    found, expected = our_loss(model, tokens, targets) / count, stock_loss(stock, tokens, targets) / count
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    found_gradients, expected_gradients = gradients(model, found), gradients(stock, expected)
    largest = max(float(each.abs().max()) for each in expected_gradients.values())
    assert largest > 100 * min(tolerance, 1e-4)
    # Rounding grows with the values. With gradients of 2 to 7, the stock model is itself 2e-5 from its result in fp64.
    torch.testing.assert_close(found_gradients, expected_gradients, atol=tolerance * max(1, largest), rtol=0)
    with torch.no_grad():  # a model makes a cache outside training, unless it is told not to
        validation = our_loss(model.eval(), tokens, targets) / count
    torch.testing.assert_close(validation, expected, atol=tolerance, rtol=0)
