"""Copies the state of the rank that is furthest to those that lack it, when a job's processes form a new group."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from train_entry.checkpointing.state import flatten_state, named_weights, unflatten_state
from train_entry.checkpointing.tensor_file import TensorSpec
from train_entry.distributed.model_state import ModelState
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost, quoted

_FILE_CHUNK = 64 << 20


class ReceivedState:
    """A peer's weights and optimizer state, on the host. The source may die halfway, so they are applied only whole."""

    def __init__(self, layout: Any, tensors: Mapping[str, Tensor]) -> None:
        self._layout = layout
        self._tensors = tensors

    def apply(self, model: ModelState, optimizer: torch.optim.Optimizer) -> None:
        for name, weight in named_weights(model).items():
            weight.detach().copy_(self._tensors[name])
        optimizer.load_state_dict(unflatten_state(self._layout, self._tensors))


def broadcast_state(
    model: ModelState, optimizer: torch.optim.Optimizer, ranks: Ranks, source: int, wanted: bool
) -> ReceivedState | None:
    """Returns the source's state on the ranks where it is `wanted`. The others only pass each tensor on."""
    own, layout = flatten_state(model, optimizer) if ranks.rank == source else ({}, None)
    specs = {name: asdict(TensorSpec.of(tensor)) for name, tensor in own.items()}
    specs, layout = ranks.broadcast_json([specs, layout], source)
    received = {}
    for name, spec in specs.items():
        tensor = own[name].detach().cpu().contiguous() if own else TensorSpec(**spec).empty("cpu")
        if tensor.numel():
            ranks.broadcast([tensor.view(-1).view(torch.uint8)], source)
        if wanted:
            received[name] = tensor
    return ReceivedState(layout, received) if wanted else None


def broadcast_folder(source_folder: Path | None, target: Path | None, ranks: Ranks, source: int) -> None:
    """Copies the files in the source's folder into `target`, on the ranks that give one."""
    files = sorted(path for path in source_folder.rglob("*") if path.is_file()) if source_folder else []
    sizes = {file.relative_to(source_folder or "").as_posix(): file.stat().st_size for file in files}
    for name, size in ranks.broadcast_json(sizes, source).items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise PeerLost(f"rank {source} sent the file {quoted(name)}, which lies outside the model's folder")
        if target:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).touch()
        for start in range(0, size, _FILE_CHUNK):
            chunk = torch.empty(min(_FILE_CHUNK, size - start), dtype=torch.uint8)
            if source_folder:
                with (source_folder / name).open("rb") as file:
                    file.seek(start)
                    file.readinto(chunk.numpy().data)
            ranks.broadcast([chunk], source)
            if target:
                with (target / name).open("ab") as file:
                    file.write(chunk.numpy().data)
