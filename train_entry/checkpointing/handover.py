"""Copies the state of the rank that is furthest to those that lack it, when a job's processes form a new group."""

import shutil
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from train_entry.checkpointing.best_model import BestModel, Export
from train_entry.checkpointing.checkpointer import Checkpointer
from train_entry.checkpointing.output import RunOutput
from train_entry.checkpointing.state import flatten_state, named_weights, unflatten_state
from train_entry.checkpointing.tensor_file import TensorSpec
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost, quoted
from train_entry.runs.history import Backlog
from train_entry.runs.weights.best_model import StoredModel

_FILE_CHUNK = 64 << 20


def hand_over(
    output: RunOutput, progress: dict[str, Any] | None, source: int, lacking: list[int]
) -> dict[str, Any] | None:
    """Gives the `lacking` ranks the state of the `source` rank, and returns its `progress` on those.

    Nothing is applied until all has arrived, so a rank is left as it was if a peer is lost meanwhile.
    """
    ranks, checkpointer, best = output.uploader.ranks, output.checkpointer, output.best_model
    records = ranks.broadcast_json(records_of(output, progress), source)
    is_lacking, export = ranks.rank in lacking, records["export"] and Export(**records["export"])
    best.is_from_peers = True
    folder = _share_export(best, export, ranks) if export else None
    tensors, layout = _broadcast_state(checkpointer, source, is_lacking) if lacking else ({}, None)
    ranks.barrier()  # no rank may count on a node that has yet to receive the best model

    if is_lacking:
        for name, weight in named_weights(checkpointer.strategy.state).items():
            weight.detach().copy_(tensors[name])
        checkpointer.optimizer.load_state_dict(unflatten_state(layout, tensors))
        adopt_records(output, records)
    best.replace(export, folder)
    return records["progress"] if is_lacking else None


def records_of(output: RunOutput, progress: dict[str, Any] | None) -> dict[str, Any]:
    """Returns all that a peer needs besides tensors and files, as JSON values."""
    checkpointer, best = output.checkpointer, output.best_model
    return {
        "progress": progress,
        "backlog": asdict(output.backlog),
        "export": best.export and asdict(best.export),
        "model": best.loaded.model_dump(),
        "saved_step": checkpointer.saved_step,
        "seconds_since_saved": time.monotonic() - checkpointer.saved_at,
    }


def adopt_records(output: RunOutput, records: dict[str, Any]) -> None:
    """Takes over what `records_of` returned on a peer."""
    checkpointer, best = output.checkpointer, output.best_model
    output.backlog, best.loaded = Backlog(**records["backlog"]), StoredModel(**records["model"])
    checkpointer.saved_step = records["saved_step"]
    checkpointer.saved_at = time.monotonic() - records["seconds_since_saved"]
    if (export := records["export"] and Export(**records["export"])) != best.export:
        best.replace(export, None)


def _broadcast_state(checkpointer: Checkpointer, source: int, is_wanted: bool) -> tuple[dict[str, Tensor], Any]:
    """Returns `flatten_state` of the source's copy of the model, on the host. Tensors are kept only if `is_wanted`."""
    strategy = checkpointer.strategy
    replicas, sender = strategy.replicas, source // strategy.shards.world_size
    own, layout = flatten_state(strategy.state, checkpointer.optimizer) if replicas.rank == sender else ({}, None)
    specs = {name: asdict(TensorSpec.of(tensor)) for name, tensor in own.items()}
    specs, layout = replicas.broadcast_json([specs, layout], sender)
    received = {}
    for name, spec in specs.items():
        tensor = own[name].detach().cpu().contiguous() if own else TensorSpec(**spec).empty("cpu")
        if tensor.numel():
            replicas.broadcast([tensor.view(-1).view(torch.uint8)], sender)
        if is_wanted:
            received[name] = tensor
    return received, layout


def _share_export(best: BestModel, export: Export, ranks: Ranks) -> Path | None:
    """Returns a folder with the files of `export` on each node's first rank, if any node has them."""
    own = best.folder if best.export == export else None
    lacks = ranks.local_rank == 0 and own is None
    states = ranks.all_gather_values((own is not None, lacks))
    holders = [rank for rank, (has, _) in enumerate(states) if has]
    if not holders or not any(lacks for _, lacks in states):
        return own
    target = best.new_folder() if lacks else None
    try:
        broadcast_folder(own if ranks.rank == holders[0] else None, target, ranks, holders[0])
    except BaseException:
        if target:
            shutil.rmtree(target)
        raise
    return target or own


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
