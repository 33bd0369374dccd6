"""The vocabulary head of a language model, run apart from the model so that it sees only the target positions."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.console import log
from train_entry.models.language.scores import TargetScores, chunked_scores

_IS_SEPARABLE: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def head_scores(model: Any, features: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> TargetScores:
    """Returns the scores for the head's inputs, (targets, hidden_size), and the labels, (targets,)."""
    projection = model.get_output_embeddings()
    weights = [weight for weight in projection.parameters() if weight.requires_grad]
    size = model.config.get_text_config(decoder=True).vocab_size

    def head(chunk: Tensor) -> Tensor:
        return _after_projection(model, projection(chunk))

    return chunked_scores(head, weights, size, features, labels, label_smoothing)


def head_inputs(model: Any, **inputs: Any) -> Tensor:
    """Runs the model without its head. Returns what the head would get, as (positions, hidden_size)."""
    found: list[Tensor] = []

    def take(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        found.append(arguments[0].flatten(0, -2))
        return arguments[0][..., :0, :].detach()

    with model.get_output_embeddings().register_forward_pre_hook(take):
        model(**inputs)
    return found[0]


def has_separable_head(model: Any) -> bool:
    """Tells whether `head_scores` does to the logits what the model does. It tries that out, once."""
    if model not in _IS_SEPARABLE:
        _IS_SEPARABLE[model] = _tried_out(model)
        if not _IS_SEPARABLE[model]:
            log.info("A %s model has a head of its own kind, so it computes all its logits.", model.config.model_type)
    return _IS_SEPARABLE[model]


def _after_projection(model: Any, logits: Tensor) -> Tensor:
    """Scales, caps or shifts the logits, as Cohere, Granite, Gemma and BART do."""
    config = model.config.get_text_config(decoder=True)

    def setting(name: str) -> float | None:  # a config.json may hold keys that its model does not read
        return getattr(config, name) if hasattr(type(config), name) else None

    if scale := setting("logit_scale"):
        logits = logits * scale
    if divisor := setting("logits_scaling"):
        logits = logits / divisor
    if cap := setting("final_logit_softcapping"):
        logits = (logits / cap).tanh() * cap
    bias = getattr(model, "final_logits_bias", None)
    return logits if bias is None else logits + bias


def _tried_out(model: Any) -> bool:
    """Puts large logits in place of the projection's, and compares what the model makes of them."""
    if (projection := model.get_output_embeddings()) is None:
        return False
    planted: list[Tensor] = []

    def plant(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
        planted.append(torch.linspace(-100, 100, output.numel()).to(output).view_as(output))
        return planted[-1].clone()

    ids = torch.ones(1, 3, dtype=torch.long, device=model.device)
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    was_training = model.training
    # Only a process's first batch comes here, so it must leave the random numbers as they were.
    with torch.no_grad(), torch.random.fork_rng([]), projection.register_forward_hook(plant):
        logits = model.eval()(input_ids=ids, attention_mask=ids, use_cache=False, **inputs).logits
    model.train(was_training)
    if [each.shape for each in planted] != [logits.shape] or logits.shape[:2] != ids.shape:
        return False
    return torch.allclose(_after_projection(model, planted[0]).float(), logits.float(), atol=1e-5)
