"""Loads the newest whole checkpoint into a model and its optimizer, with no copy of the file in memory."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.checkpointing.state import MODEL_PREFIX, named_weights, unflatten_state
from train_entry.checkpointing.tensor_file import DamagedFile, TensorReader, TensorSpec
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.strategy import ParallelStrategy
from train_entry.errors import InputError
from train_entry.runs.checkpoints import Checkpoints, Manifest, written_by_later_release


def restore_newest(
    checkpoints: Checkpoints,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    ranks: Ranks,
    strategy: ParallelStrategy,
    knows_progress: Callable[[Mapping[str, Any]], bool],
) -> Manifest | None:
    """Returns the manifest of what it loaded, or None if the run has no checkpoint. This is a collective.

    Rank 0 alone reads, so that the store serves the file once. It reads straight into the model, and learns only at
    the file's end whether that was whole. If not, an older checkpoint overwrites every tensor, or the run is refused.
    `knows_progress` tells whether this release understands all of the loop's stored state.
    """
    weights = named_weights(model)
    tensors: dict[str, Tensor] = {}
    specs: dict[str, TensorSpec] = {}

    def allocate() -> None:
        tensors.clear()
        tensors.update(weights | _empty_optimizer_state(specs, model, ranks))

    def read(manifest: Manifest) -> bool:
        if manifest.state.keys() != {"progress", "optimizer"} or not knows_progress(manifest.state["progress"]):
            raise written_by_later_release(checkpoints.at(manifest.step))
        try:
            reader = TensorReader(checkpoints.tensor_file(manifest), manifest.tensors.size)
            misfit = _first_misfit(reader.specs, weights)
            if misfit is None:
                specs.clear()
                specs.update(reader.specs)
                allocate()
                reader.read_into(tensors)
            is_whole = reader.sha256() == manifest.tensors.sha256
        except (DamagedFile, FileNotFoundError):
            return False
        if is_whole and misfit:
            raise InputError(
                f"The checkpoint does not fit the model at {misfit}. Restore the code, or use --overwrite."
            )
        return is_whole

    def read_newest() -> dict[str, Any] | None:
        manifest = checkpoints.newest_whole(read=read)
        described = {name: asdict(spec) for name, spec in specs.items()}
        return {"manifest": manifest.model_dump(mode="json"), "specs": described} if manifest else None

    if (found := ranks.run_on_main(read_newest)) is None:
        return None
    if not ranks.is_main:
        specs.update({name: TensorSpec(**spec) for name, spec in found["specs"].items()})
        allocate()
    strategy.distribute(tensors)
    manifest = Manifest.model_validate(found["manifest"])
    optimizer.load_state_dict(unflatten_state(manifest.state["optimizer"], tensors))
    return manifest


def _first_misfit(specs: Mapping[str, TensorSpec], weights: Mapping[str, Tensor]) -> str | None:
    """Returns the name of a weight that the file or the model lacks, or whose shapes differ."""
    stored = {name: spec.shape for name, spec in specs.items() if name.startswith(MODEL_PREFIX)}
    own = {name: list(weight.shape) for name, weight in weights.items()}
    return next((name for name in sorted(stored | own) if stored.get(name) != own.get(name)), None)


def _empty_optimizer_state(specs: Mapping[str, TensorSpec], model: nn.Module, ranks: Ranks) -> dict[str, Tensor]:
    """Allocates the tensors that the optimizer will keep.

    With several ranks, each weight's state goes straight to the model's device, since only rank 0 has room for it on
    the host. One process may have a device map, so there the optimizer moves each tensor to its weight.
    """
    device = next(model.parameters()).device if ranks.world_size > 1 else "cpu"
    return {
        name: spec.empty(device if spec.shape and re.match(r"optimizer/state/\d+/", name) else "cpu")
        for name, spec in specs.items()
        if not name.startswith(MODEL_PREFIX)
    }
