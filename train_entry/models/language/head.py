"""The vocabulary head of a language model, run apart from the model so that it sees only the target positions."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.console import log
from train_entry.models.adaptations import Adaptations
from train_entry.models.kernels.vocabulary import project
from train_entry.models.language.cross_entropy import Head

_IS_SEPARABLE: dict[tuple[type, str], bool] = {}
"""The results of `_head_matches_model`, by the model's class and config."""


def separate_head(model: Any) -> Head:
    """Returns the head that turns the result of `head_inputs` into the model's logits."""
    projection = model.get_output_embeddings()
    trained = [weight for weight in projection.parameters() if weight.requires_grad]
    size = model.config.get_text_config(decoder=True).vocab_size
    return Head(lambda features: _after_projection(model, project(projection, features)), trained, size)


def head_inputs(model: Any, **inputs: Any) -> Tensor:
    """Runs the model without its head. Returns what the head would get, as (positions, hidden_size)."""
    found: list[Tensor] = []

    def take(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        found.append(arguments[0].flatten(0, -2))
        return arguments[0][..., :0, :].detach()

    with model.get_output_embeddings().register_forward_pre_hook(take):
        model(**inputs)
    return found[0]


def padded_features(
    model: Any, groups: Iterable[dict[str, Any]], adaptations: Adaptations
) -> tuple[Tensor, Head | None]:
    """Runs the model on each group of padded inputs. Returns the features of all positions, and the head for them.

    If the head does not run apart, it is None, and the features are the logits.
    """
    if adaptations.fast_path.is_on and _has_separable_head(model):
        return torch.cat([head_inputs(model, **inputs) for inputs in groups]), separate_head(model)
    return torch.cat([model(**inputs).logits.flatten(0, 1) for inputs in groups]), None


def _has_separable_head(model: Any) -> bool:
    key = type(model), model.config.to_json_string(use_diff=False)
    if key not in _IS_SEPARABLE:
        _IS_SEPARABLE[key] = _head_matches_model(model)
        if not _IS_SEPARABLE[key]:
            log.info("A %s model has a head of its own kind, so it computes all its logits.", model.config.model_type)
    return _IS_SEPARABLE[key]


def _after_projection(model: Any, logits: Tensor) -> Tensor:
    """Scales, caps or shifts the logits, as Cohere, Granite, Gemma and BART do."""
    config = model.config.get_text_config(decoder=True)

    def setting(name: str) -> float | None:  # a config.json may hold keys that its model does not read
        return getattr(config, name) if hasattr(type(config), name) else None

    if scale := setting("logit_scale"):
        logits = logits * scale
    if divisor := setting("logits_scaling"):
        logits = logits / divisor
    # Gemma 3 with its vision tower ignores the cap in the config of its text model.
    if (cap := setting("final_logit_softcapping")) and model.config.model_type != "gemma3":
        logits = (logits / cap).tanh() * cap
    bias = getattr(model, "final_logits_bias", None)
    return logits if bias is None else logits + bias


def _head_matches_model(model: Any) -> bool:
    """Tells whether `_after_projection` changes the logits as the model does. A trial pass plants large ones."""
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
