"""Reads the sizes that decide a model's memory from its modules and its config. It needs no weights."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from train_entry.config.experiment import Experiment
from train_entry.distributed.autocasting import is_expert_stack
from train_entry.distributed.sharding.layout import assign_units, collect_weights
from train_entry.models.adaptations import UNADAPTED
from train_entry.models.forward import MAX_GROUP_PADDING
from train_entry.models.language.decoder import can_pack_decoder
from train_entry.models.language.encoder_decoder import can_pack_encoder_decoder
from train_entry.models.language.other_parts import other_parts
from train_entry.models.memory.footprint import ModelSizes
from train_entry.models.packed_bert.encoder import can_pack
from train_entry.models.quantized.four_bits import expansion_of
from train_entry.models.quantized.qlora import quantizable

# With dropout, a layer also keeps its masks, and its values both before and after them.
_DROPOUT_FACTOR = 1.4
# A token is copied for each of its experts, sorted, weighted and sorted back.
_EXPERT_FACTOR = 1.7
# What transformers' own chunked delta rule, as in Qwen3.5, keeps for each number of a token's values.
_DELTA_RULE_FACTOR = 24
# A micro-batch may have more masked tokens than their probability says.
_MASK_MARGIN = 1.2
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts")
_ATTENTION_DROPOUT = ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop")


def measure_model(model: Any, experiment: Experiment, device_type: str) -> ModelSizes:
    """Returns the sizes of a transformers model, which may have its adapter and must not be sharded yet."""
    config, generates = model.config.get_text_config(decoder=True), model.can_generate()
    vocabulary, hidden_size = model.get_input_embeddings().weight.shape
    hidden_size = getattr(config, "hidden_size", None) or hidden_size
    layers = getattr(config, "num_hidden_layers", None) or 1
    of_layers = list(config.per_layer_config) if config.is_heterogeneous else [config] * layers
    heads = max(getattr(each, "num_attention_heads", None) or 1 for each in of_layers)
    cached = sum(2 * _key_width(each, heads, hidden_size) for each in of_layers)
    is_encoder_decoder = model.config.is_encoder_decoder
    if generates:
        is_packed = can_pack_encoder_decoder(model) if is_encoder_decoder else can_pack_decoder(model)
    else:
        is_packed = can_pack(model, UNADAPTED)
    keeps_scores = _keeps_scores(model, experiment, device_type)
    blocks, rest = assign_units(model, list(collect_weights(model, torch.device("meta")).values()))
    adapter = sum(weight.numel() for name, weight in model.named_parameters() if "lora_" in name)
    stacks = [
        each for module in model.modules() for each in module.parameters(False) if is_expert_stack(module, each.shape)
    ]
    return ModelSizes(
        device=device_type,
        weights=sum(weight.numel() for weight in model.parameters()) - adapter,
        trained_weights=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        linear_widths=_linear_widths(model, model) + sum(len(each) * sum(each.shape[1:]) for each in stacks),
        block_weights=max((sum(each.shape.numel() for each in block) for block in blocks.values()), default=0),
        weights_outside_blocks=sum(each.shape.numel() for each in rest) - adapter,
        vocabulary=vocabulary,
        hidden_size=hidden_size,
        layers=layers,
        activations=_activations(model, experiment, layers, hidden_size),
        scores=heads if keeps_scores else 0,
        stock_scores=heads if keeps_scores or config._attn_implementation == "eager" else 0,
        cached=cached if generates else 0,
        logit_share=1 if generates else min(1, _MASK_MARGIN * getattr(experiment.data, "mask_probability", 0)),
        group_padding=MAX_GROUP_PADDING[device_type],
        is_packed=is_packed,
        is_encoder_decoder=is_encoder_decoder,
        generates=generates,
        quantizable_weights=sum(weight.numel() for weight in quantizable(model).values()),
        four_bit_weights=sum(weight.numel() for weight in model.parameters() if expansion_of(weight)),
    )


def _key_width(config: Any, heads: int, hidden_size: int) -> int:
    """Returns the numbers in one layer's key for one token."""
    head_size = getattr(config, "head_dim", None) or hidden_size // heads
    return (getattr(config, "num_key_value_heads", None) or heads) * head_size


def _activations(model: Any, experiment: Experiment, layers: int, hidden_size: int) -> int:
    """Counts the numbers that one token leaves for the backward pass.

    A linear layer's input is kept for its gradient, and its output by the operation that follows.
    """
    config, keys = model.config.get_text_config(decoder=True), dict(experiment.model)
    count: float = _linear_widths(model, model)
    if model.config.is_encoder_decoder and model.can_generate():  # a token passes through one of the two stacks
        count = max(in_encoder := _linear_widths(model.get_encoder(), model), count - in_encoder)
    if groups := getattr(config, "num_hidden_groups", None):  # ALBERT runs the same layers again
        count *= layers / groups
    norms = sum("Norm" in type(module).__name__ for module in model.modules())
    if not model.config.is_encoder_decoder:  # Gemma has more than the two in each layer that this count allows for
        count += max(0, norms - 2 * layers) * hidden_size
    of_experts = sum(sum(weight.shape[1:]) for weight in model.parameters() if weight.ndim == 3)
    count += _EXPERT_FACTOR * of_experts * max(getattr(config, key, None) or 0 for key in _EXPERTS_PER_TOKEN)
    if linear_layers := list(getattr(config, "layer_types", None) or ()).count("linear_attention"):
        values = getattr(config, "linear_num_value_heads", 0) * getattr(config, "linear_value_head_dim", 0)
        count += _DELTA_RULE_FACTOR * linear_layers * values
    rates = [module.p for module in model.modules() if isinstance(module, nn.Dropout)]
    has_dropout = any(rates) or getattr(config, "dropout", None) or (keys["lora"] and keys["lora"].dropout)
    # The packed encoder's own backward passes keep little of dropout.
    return int(count * (_DROPOUT_FACTOR if has_dropout and not can_pack(model, UNADAPTED) else 1))


def _linear_widths(part: nn.Module, model: Any) -> int:
    """Adds up the inputs and outputs of the linear layers in a part of the model, apart from its head and adapter.

    The towers for images and sound are left out too.
    """
    others = [model.get_output_embeddings(), *map(model.get_submodule, other_parts(model))]
    left_out = {module for other in others if other is not None for module in other.modules()}
    return sum(
        sum(module.weight.shape)
        for name, module in part.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module not in left_out and "lora_" not in name
    )


def _keeps_scores(model: Any, experiment: Experiment, device_type: str) -> bool:
    """Tells whether attention holds its scores: with a cap, with T5's bias, or with dropout on CPU."""
    config = model.config.get_text_config(decoder=True)
    has_dropout = dict(experiment.model)["dropout"] or any(getattr(config, key, 0) for key in _ATTENTION_DROPOUT)
    return bool(
        getattr(config, "attn_logit_softcapping", None)
        or hasattr(config, "relative_attention_num_buckets")
        or (device_type == "cpu" and has_dropout)
    )
