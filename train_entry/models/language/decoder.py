"""Runs a decoder up to its head: packed where that is known to be safe, and otherwise padded."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.models.adaptations import Adaptations
from train_entry.models.forward import padded_inputs, padded_layout
from train_entry.models.grouping import with_fillers
from train_entry.models.kernels.onednn import filler_count
from train_entry.models.language.attention import PACKED, SequenceAttention, SharedRows, attention_implementation
from train_entry.models.language.cross_entropy import Head
from train_entry.models.language.head import head_inputs, padded_features, separate_head
from train_entry.models.language.linear_attention import LINEAR_ATTENTION_DECODERS, keep_examples_apart
from train_entry.models.language.positions import frequency_classes
from train_entry.models.text.tokens import Tokens, array_to_device, positions_in

PACKED_DECODERS = (
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "gemma4_unified_text",
    "gpt2",
    "gpt_neox",
    "gpt_oss",
    "granite",
    "llama",
    "ministral3",
    "mistral",
    "mixtral",
    "olmo2",
    "olmo3",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "starcoder2",
    *LINEAR_ATTENTION_DECODERS,
)
"""The model types whose tokens meet in attention alone, and which tell the attention function all about their mask."""
PACKED_MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")
"""The model types that also take images, and hand a packed text on to their decoder as it is."""


def decoder_features(
    model: Any, tokens: Tokens, groups: np.ndarray, router_logits: bool, adaptations: Adaptations
) -> tuple[Tensor, Tensor, Head | None]:
    """Returns the features that the model computed, the row of each token among them, (tokens,), and their head.

    `groups` and `router_logits` are as in `token_logprobs`.
    """
    options = {"use_cache": False}
    if getattr(model.config.get_text_config(decoder=True), "output_router_logits", False):
        options["output_router_logits"] = router_logits
    classes = frequency_classes(model.config, tokens.lengths)
    if (classes == classes[:1]).all():
        return _features(model, tokens, groups, options, adaptations)

    # The shortest go first, since dynamic scaling keeps the frequencies of a longer call.
    calls = [np.flatnonzero(classes == number) for number in np.unique(classes)]
    features: list[Tensor] = []
    rows = []
    for sequences in calls:
        own, own_rows, head = _features(model, tokens.select(sequences), groups[sequences], options, adaptations)
        rows.append(own_rows + sum(map(len, features)))
        features.append(own)
    order = array_to_device(tokens.indices_of(np.concatenate(calls)).argsort(), tokens.ids.device)
    return torch.cat(features), torch.cat(rows)[order], head


def _features(
    model: Any, tokens: Tokens, groups: np.ndarray, options: dict[str, bool], adaptations: Adaptations
) -> tuple[Tensor, Tensor, Head | None]:
    """Does the work of `decoder_features` for sequences that may share a call of the model."""
    if not (adaptations.may_pack and can_pack_decoder(model)):
        layout = padded_layout(model, tokens, adaptations)
        padded = (inputs | options for inputs in padded_inputs(model, tokens, layout))
        features, head = padded_features(model, padded, adaptations)
        return features, layout.unpad_index, head

    ids, device = tokens.ids, tokens.ids.device
    positions = array_to_device(positions_in(tokens.lengths), device)
    rows = torch.arange(len(ids), device=device)
    if shared := _shared_rows(tokens, groups):
        ids, positions, rows = ids[shared.token_of_row], positions[shared.token_of_row], shared.row_of_token
    decoder = model.get_decoder()
    fillers = filler_count(ids, decoder.config.hidden_size)
    ids, positions = with_fillers(ids, fillers), with_fillers(positions, fillers)
    attention = SequenceAttention(tokens.lengths, tokens.lengths, device, shared, fillers=fillers)
    if decoder.config.model_type in LINEAR_ATTENTION_DECODERS:
        keep_examples_apart(decoder)
    with attention_implementation([decoder.config], PACKED):
        features = head_inputs(
            model, input_ids=ids[None], position_ids=positions[None], causal_attention=attention, **options
        )
    return features, rows, separate_head(model)


def can_pack_decoder(model: Any) -> bool:
    """Tells whether packed sequences give this model's own results."""
    config = model.config.get_text_config(decoder=True)
    # With "vision", only an image's tokens see those behind them.
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    is_multimodal = model.config.model_type in PACKED_MULTIMODAL
    is_known = config.model_type in PACKED_DECODERS and (config is model.config or is_multimodal)
    is_stock = type(model).__module__.startswith("transformers.")
    # Such a SmolLM3 masks by a window, and tells the attention function that it has none.
    hides_window = config.model_type == "smollm3" and not config.use_sliding_window
    hides_window = hides_window and "sliding_attention" in config.layer_types
    return is_stock and is_known and getattr(config, "is_causal", True) and not (is_bidirectional or hides_window)


@contextlib.contextmanager
def recording_routers(model: Any) -> Iterator[list[Tensor]]:
    """Yields a list that gets the routers' logits, (layers, positions, experts), of each call that asks for them."""
    recorded: list[Tensor] = []

    def record(module: Any, arguments: Any, keywords: dict[str, Any], output: Any) -> None:
        if keywords.get("output_router_logits"):
            device = keywords["input_ids"].device
            recorded.append(torch.stack([logits.flatten(0, -2).to(device) for logits in output.router_logits]))

    with model.register_forward_hook(record, with_kwargs=True):
        yield recorded


def _shared_rows(tokens: Tokens, groups: np.ndarray) -> SharedRows | None:
    """Gives one row to each token of a prefix that a group's sequences share, or all do, such as a system prompt."""
    lengths, starts, device = tokens.lengths, tokens.starts, tokens.ids.device
    if len(lengths) < 2:
        return None
    ids = tokens.ids.cpu().numpy() if tokens.host_ids is None else tokens.host_ids
    numbers, sizes = np.unique(groups, return_counts=True)
    computed_at = np.arange(len(ids))
    for sequences in [*(np.flatnonzero(groups == number) for number in numbers[sizes > 1]), np.arange(len(lengths))]:
        openings = starts[sequences, None] + np.arange(lengths[sequences].min())
        prefix_length = (ids[openings] == ids[openings[0]]).all(0).cumprod().sum()
        if prefix_length > 1:  # a start token alone is not worth the copies
            computed_at[openings[:, :prefix_length]] = openings[0, :prefix_length]
    token_of_row, row_of_token = np.unique(computed_at, return_inverse=True)
    if len(token_of_row) == len(ids):
        return None
    return SharedRows(array_to_device(row_of_token, device), array_to_device(token_of_row, device))
