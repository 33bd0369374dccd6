"""Runs a transformers model on `Tokens`: packed where that gives the same result, else padded in groups by length."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from train_entry.data.encoded import Column
from train_entry.models.adaptations import Adaptations
from train_entry.models.grouping import PaddedLayout, group_by_length, make_layout
from train_entry.models.kernels.onednn import with_filler_rows
from train_entry.models.kernels.vocabulary import project
from train_entry.models.language.cross_entropy import Logprobs, logprobs_of_logits
from train_entry.models.packed_bert.encoder import (
    can_pack,
    is_stock_bert,
    last_states,
    packed_head,
    packed_states,
    vocabulary_head,
)
from train_entry.models.text.tokens import Tokens, array_to_device

# The padded positions that a group may have. More than in attention, since each group costs a pass through the model.
MAX_GROUP_PADDING = {"cpu": 256, "cuda": 4096}
# These mix neighbouring positions by convolution, pooling or blocks, which the attention mask does not reach.
_SEE_PADDING = {
    "big_bird",
    "bigbird_pegasus",
    "canine",
    "convbert",
    "fnet",
    "funnel",
    "mobilebert",
    "mra",
    "nystromformer",
    "reformer",
    "yoso",
}


def sequence_logits(model: Any, tokens: Tokens, adaptations: Adaptations) -> Tensor:
    """Returns the logits of a model with a classification head, as (sequences, classes)."""
    if can_pack(model, adaptations):
        return token_logits(model, tokens, array_to_device(tokens.starts, tokens.ids.device), adaptations)[0]
    config = model.config
    # These heads read the last position, or all of them, without the attention mask.
    head_reads_padding = config.model_type in ("xlnet", "xlm", "flaubert") and config.summary_type != "first"
    # XLNet's positions are relative, so it can be padded on the left.
    pad_left = config.model_type == "xlnet" and config.summary_type == "last"
    if _stated_padding_id(model) is None:  # a decoder then refuses a batch of several sequences
        layout = make_layout(list(np.arange(len(tokens.lengths))[:, None]), tokens.lengths, tokens.ids.device)
    else:
        layout = padded_layout(model, tokens, adaptations, may_pad=pad_left or not head_reads_padding)
    logits = []
    for inputs in padded_inputs(model, tokens, layout):
        logits.append(model(**(_pad_left(inputs) if pad_left else inputs)).logits)
    return torch.cat(logits)[np.argsort(np.concatenate(layout.groups))]


def token_logits(model: Any, tokens: Tokens, rows: Tensor, adaptations: Adaptations) -> tuple[Tensor, Tensor]:
    """Returns the logits, (rows, classes), and last states, (rows, hidden_size), of the tokens at `rows`.

    The head runs on those tokens alone.
    """
    if can_pack(model, adaptations):
        states = last_states(model, tokens, rows, adaptations)
        return packed_head(model, states), states

    layout = padded_layout(model, tokens, adaptations)
    positions, order = layout.unpad_index[rows].sort()
    kept_states: list[Tensor] = []
    logits, start = [], 0
    for inputs in padded_inputs(model, tokens, layout):
        end = start + inputs["input_ids"].numel()
        in_group = positions[(start <= positions) & (positions < end)] - start
        start = end

        def keep_rows(encoder: Any, arguments: Any, output: Any, in_group: Tensor = in_group) -> None:
            kept_states.append(output.last_hidden_state.flatten(0, 1)[in_group])
            output.last_hidden_state = kept_states[-1][None]

        with model.base_model.register_forward_hook(keep_rows):
            logits.append(model(**inputs).logits[0])
    return torch.cat(logits)[order.argsort()], torch.cat(kept_states)[order.argsort()]


def masked_logprobs(
    model: Any, tokens: Tokens, rows: Tensor, labels: Tensor, adaptations: Adaptations, adds_to_grad: bool = False
) -> Logprobs:
    """Returns a masked LM's log-probabilities of `labels` at `rows`, both (masked,). `project` explains the flag."""
    if can_pack(model, adaptations):
        features, projection = vocabulary_head(model, last_states(model, tokens, rows, adaptations))
        logits = project(projection, with_filler_rows(features, projection.out_features), adds_to_grad)
    else:
        logits, _ = token_logits(model, tokens, rows, adaptations)
    return logprobs_of_logits(logits, labels, in_place=adaptations.fast_path.is_on)


def layer_states(encoder: Any, tokens: Tokens, layers: Sequence[int], adaptations: Adaptations) -> list[Tensor]:
    """Returns the outputs of a plain encoder's `layers`, each (tokens, hidden_size). Layer 0 is the embeddings."""
    if can_pack(encoder, adaptations):
        states = list(itertools.islice(packed_states(encoder, tokens, None, adaptations), max(layers) + 1))
        return [states[layer] for layer in layers]
    layout = padded_layout(encoder, tokens, adaptations)
    outputs = [
        encoder(**inputs, output_hidden_states=True).hidden_states for inputs in padded_inputs(encoder, tokens, layout)
    ]
    return [layout.unpad([output[layer] for output in outputs]) for layer in layers]


def padding_id(model: Any) -> int:
    """Returns the token id that this module pads the model's inputs with."""
    return _stated_padding_id(model) or 0


def _stated_padding_id(model: Any) -> int | None:
    """Returns the config's padding id, by which a decoder's head finds a text's last token."""
    return getattr(getattr(model.config, "text_config", model.config), "pad_token_id", 0)


def used_embedding_rows(model: Any, ids: Column, adaptations: Adaptations) -> dict[nn.Embedding, np.ndarray]:
    """Returns the rows of the input embeddings that these ids can train, for `Task.used_rows`."""
    # Another model may look up ids of its own, or tie the table to a head.
    if not is_stock_bert(model) or adaptations.adapter:
        return {}
    return {model.get_input_embeddings(): np.append(ids.distinct(), padding_id(model))}


def sees_padding(model: Any) -> bool:
    """Tells whether padding changes the states of the real tokens, in spite of the attention mask."""
    return model.config.model_type in _SEE_PADDING


def padded_layout(model: Any, tokens: Tokens, adaptations: Adaptations, may_pad: bool = True) -> PaddedLayout:
    """Groups the sequences by length. A model that would see padding gets groups of one length each."""
    device = tokens.ids.device
    if not may_pad or sees_padding(model):
        return group_by_length(tokens.lengths, 0, device)
    # A sharded model would be gathered again for each group, and would hold its whole gradient until the last.
    if adaptations.sharding and not adaptations.sharding.is_exact:
        return make_layout([np.arange(len(tokens.lengths))], tokens.lengths, device)
    return group_by_length(tokens.lengths, MAX_GROUP_PADDING[device.type], device)


def _pad_left(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Moves the padding of each (sequences, longest) input from the right to the left."""
    order = inputs["attention_mask"].argsort(dim=1, stable=True)
    return {name: values.gather(1, order) for name, values in inputs.items()}


def padded_inputs(model: Any, tokens: Tokens, layout: PaddedLayout) -> Iterator[dict[str, Tensor]]:
    """Yields the model's keyword arguments for each group, as tensors of (sequences, longest)."""
    types = [] if tokens.types is None else layout.pad(tokens.types)
    for index, (ids, mask) in enumerate(zip(layout.pad(tokens.ids), layout.masks, strict=True)):
        inputs = {"input_ids": ids.where(mask, padding_id(model)), "attention_mask": mask.long()}
        if types:
            inputs["token_type_ids"] = types[index]
        yield inputs
