"""Chooses the type of an exported model's weights, by how much of the training's update each type would keep."""

import copy
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from train_entry.console import log
from train_entry.errors import InputError
from train_entry.models.export.merging import Update
from train_entry.models.export.row_blocks import blocks_of, by_rows, row_blocks, rows_of
from train_entry.models.export.stored import commonest_dtype
from train_entry.models.sources import ModelSource

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MOST_LOST_SHARE = 0.25
"""With SmolLM2-135M, a loss of 8% moved the predictions 0.2% as far as training had, by KL divergence, and 36% moved
them 4%. A loss of 62% moved them 17%."""


@dataclass(frozen=True)
class Choice:
    """The type of an export, and the share of the update that it loses, if that is known."""

    dtype: str
    lost_share: float | None


def own_dtype(source: ModelSource) -> str:
    """Returns the type that a model is stored in. Its config may state another, or none."""
    config = source.read_json()
    stated = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
    found = commonest_dtype(source.folder(weights=True)) or stated
    return next((name for name, dtype in DTYPES.items() if dtype == found), "fp32")


def choose_dtype(asked: str | None, own: str, updates: Sequence[Update]) -> Choice:
    """Returns the type that was asked for, or else the base's `own` unless that loses too much. It logs why."""
    dtype = asked or own
    if not updates:
        log.info("The weights are in %s. Without the pretrained model, their update cannot be measured.", dtype)
        return Choice(dtype, None)
    share = lost_share(updates, DTYPES[dtype])
    if share <= MOST_LOST_SHARE:
        log.info("The weights are in %s, which loses %.1f%% of the training's update.", dtype, 100 * share)
    elif asked and math.isfinite(share):
        log.warning(
            "The weights are in %s, which rounds away %.0f%% of the training's update. --dtype fp32 keeps it.",
            dtype,
            100 * share,
        )
    elif not asked:
        problem = f"would round away {share:.0%} of the training's update" if share < math.inf else "cannot hold them"
        log.warning(
            "The weights are in fp32, because the base's %s %s. Serve them in fp32 too, or choose with --dtype.",
            dtype,
            problem,
        )
        return Choice("fp32", 0.0)
    return Choice(dtype, share)


def dtype_for_numbers(asked: str | None) -> str:
    """Returns the type of a regression model, which is fp32 unless another was asked for.

    Its head's bias and its outputs are as large as the targets, so bf16 would turn 2019 and 2021 into 2016 and 2024.
    """
    if asked in ("bf16", "fp16"):
        digits = "two or three" if asked == "bf16" else "three or four"
        log.warning("In %s, the model's predictions have only %s digits. --dtype fp32 keeps them all.", asked, digits)
    return asked or "fp32"


def lost_share(updates: Sequence[Update], dtype: torch.dtype) -> float:
    """Returns the share of the update that rounding takes away, measured along the update. It is infinite on overflow.

    A change below half the gap between two numbers leaves a weight as it was. The rest of the rounding error points
    in no particular direction, and moves the logits far less than as large a loss of the update does.
    """
    if dtype == torch.float32:
        return 0.0
    kept = whole = 0.0
    for update in updates:
        for rows, block in zip(row_blocks(update.after), blocks_of(update.after), strict=True):
            before, after = rows_of(update.before, rows).float(), block.float()
            change = after - before
            kept += float(after.to(dtype).float().sub_(before.to(dtype)).mul_(change).sum())
            whole += float(change.square_().sum())
    if not math.isfinite(kept):
        return math.inf
    return max(0.0, 1 - kept / whole) if whole else 0.0


def in_dtype(model: Any, tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns the model's tensors, deferred, in the types that transformers gives them when it loads `dtype`."""
    with torch.device("meta"):
        empty = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    built, plan = empty.state_dict(), empty._get_dtype_plan(dtype)

    def cast(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        planned = (kept for pattern, kept in plan.items() if re.search(pattern.replace("*", ".*"), name))
        target = next(planned, built[name].dtype if name in built else dtype)
        if not tensor.ndim:
            return _rounded(name, tensor, target)
        return by_rows(tensor.shape, target, lambda rows: _rounded(name, rows_of(tensor, rows), target))

    return {name: cast(name, tensor) for name, tensor in tensors.items()}


def _rounded(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = values.to(dtype)
    if dtype == torch.float16 and (overflows := rounded.isinf() & values.isfinite()).any():
        largest = float(values[overflows].abs().max())
        raise InputError(f"{name} holds {largest:.3g}, which is too large for fp16. Use --dtype bf16 or fp32.")
    return rounded
