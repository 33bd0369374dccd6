"""Scores given tokens through the KV cache, so that a run's check of its fast path covers generation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.models.adaptations import Adaptations
from train_entry.models.generation.batching import Scheduler
from train_entry.models.generation.passes import can_use_cache, next_logits
from train_entry.models.generation.rows import Row
from train_entry.models.language.positions import frequency_classes
from train_entry.models.text.tokens import Tokens

_NEW_TOKENS = 2


@torch.no_grad()
def cached_logprobs(
    model: Any, tokens: Tokens, sources: Tokens | None, adaptations: Adaptations
) -> tuple[list[int], Tensor] | None:
    """Returns the indices of a few of `tokens`, and their log-probabilities when they are generated one by one.

    The arguments are those of `token_logprobs`. The result is None if the model would generate through `generate`.
    """
    is_suited = tokens.lengths.min() > _NEW_TOKENS and not frequency_classes(model.config, tokens.lengths).any()
    if not (is_suited and can_use_cache(model, adaptations)):
        return None
    ids, index_of = tokens.ids.cpu().numpy(), {}
    for number, (start, length) in enumerate(zip(tokens.starts.tolist(), tokens.lengths.tolist(), strict=True)):
        if sources is None:
            first_new = start + length - _NEW_TOKENS
            index_of[Row(ids[start:first_new], 0, 0, _NEW_TOKENS)] = first_new
        else:
            prompt = sources.select(np.array([number])).ids.cpu().numpy()
            start_token = int(
                model.prepare_decoder_input_ids_from_labels(tokens.ids[None, start : start + length])[0, 0]
            )
            index_of[Row(prompt, 0, 0, _NEW_TOKENS, start_token)] = start

    room = sum(row.room for row in index_of)
    scheduler, found = Scheduler(list(index_of), room, room), {}
    while chunks := scheduler.next_pass():
        ready, logits = next_logits(model, scheduler.cache, chunks)
        assert logits is not None
        for row, logprobs in zip(ready, logits.float().log_softmax(1), strict=True):
            index = index_of[row] + len(row.new)
            row.new.append(int(ids[index]))
            found[index] = logprobs[row.new[-1]]
        scheduler.finish([row for row in ready if len(row.new) == row.most])
    return list(found), torch.stack(list(found.values()))
