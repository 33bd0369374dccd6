"""The packed and the grouped forward pass give the stock model's outputs and gradients."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from tests.support.models.tiny import ARCHITECTURES
from train_entry.models import forward
from train_entry.models.adaptations import UNADAPTED, FastPath
from train_entry.models.kernels.modules import use_kernels
from train_entry.models.packed_bert.encoder import can_pack
from train_entry.models.text.tokens import Tokens

LENGTHS = np.array([5, 120, 1, 17, 17, 100, 3, 40, 2, 9])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build(tiny, architecture, head, device):
    torch.manual_seed(0)
    kind = getattr(transformers, f"AutoModel{head}")
    if architecture in ARCHITECTURES:
        return kind.from_pretrained(tiny(architecture)).to(device)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    return kind.from_config(transformers.AutoConfig.for_model(architecture, vocab_size=80, **sizes)).eval().to(device)


def batch(model):
    ids = torch.randint(60, (LENGTHS.sum(),), device=model.device)  # the padding id too
    types = None if model.config.model_type == "distilbert" else torch.randint_like(ids, 2)
    padded = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": types}
    inputs = {
        name: pad_sequence(flat.split(LENGTHS.tolist()), True) for name, flat in padded.items() if flat is not None
    }
    return Tokens(ids, LENGTHS, types), inputs


def gradients(model, output):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    output.sin().mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification", "ForMaskedLM"])
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "electra"])
def test_outputs_and_gradients(tiny, architecture, head, training, device):
    model = build(tiny, architecture, head, device).train(training)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 1e-12  # takes the path with dropout, and drops nothing
    assert can_pack(model, UNADAPTED) == (architecture != "electra")
    tokens, inputs = batch(model)
    expected = model(**inputs).logits
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    if head == "ForSequenceClassification":
        found = forward.sequence_logits(model, tokens, UNADAPTED)
    else:
        rows = torch.randperm(len(tokens.ids), device=device)[:50]
        found, expected = (
            forward.token_logits(model, tokens, rows, UNADAPTED)[0],
            expected[inputs["attention_mask"].bool()][rows],
        )
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(gradients(model, found), gradients(model, expected), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForMaskedLM"])
@pytest.mark.parametrize("architecture", ["bert", "electra"])
def test_filler_rows_and_onednn_change_no_output_or_gradient(tiny, architecture, head, all_through_onednn):
    model = build(tiny, architecture, head, "cpu")
    use_kernels(ours := copy.deepcopy(model), FastPath())
    tokens, inputs = batch(model)
    expected = model(**inputs).logits
    if head == "ForMaskedLM":
        rows = torch.randperm(len(tokens.ids))[:50]
        logits = expected[inputs["attention_mask"].bool()][rows]
        expected = -torch.nn.functional.cross_entropy(logits, tokens.ids[rows], reduction="none")
        found = forward.masked_logprobs(ours, tokens, rows, tokens.ids[rows], UNADAPTED).values
    else:
        found = forward.sequence_logits(ours, tokens, UNADAPTED)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(gradients(ours, found), gradients(model, expected), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "electra"])
def test_each_layers_states(tiny, architecture):
    model = build(tiny, architecture, "", "cpu")
    tokens, inputs = batch(model)
    expected = [
        states[inputs["attention_mask"].bool()] for states in model(**inputs, output_hidden_states=True).hidden_states
    ]
    torch.testing.assert_close(
        forward.layer_states(model, tokens, [0, 1, 2], UNADAPTED), expected, atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_dropout_of_the_stock_model_acts_as_strongly(tiny, architecture):
    model = build(tiny, architecture, "ForSequenceClassification", "cpu").train()
    ids = torch.randint(5, 60, (12,)).repeat(1500, 1)
    modules = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Dropout)}
    for name, active in modules.items():
        for module in modules.values():
            module.p = 0.3 if module is active else 0.0
        with torch.no_grad():
            found, expected = (
                forward.sequence_logits(model, Tokens(ids.flatten(), np.full(1500, 12)), UNADAPTED),
                model(ids).logits,
            )
        assert found.std(0).mean().item() == pytest.approx(expected.std(0).mean().item(), rel=0.15), name
