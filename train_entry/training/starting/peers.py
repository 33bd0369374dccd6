"""Hands the state of the rank that is furthest to those that lack it, when a job's processes form a new group."""

import shutil
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from train_entry.checkpointing.best_model import BestModel, Export
from train_entry.checkpointing.state import flatten_state, named_weights, unflatten_state
from train_entry.checkpointing.tensor_file import TensorSpec
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost, quoted
from train_entry.membership.choice import choose_source
from train_entry.runs.groups import NO_POSITION
from train_entry.runs.history import Backlog
from train_entry.runs.weights.best_model import StoredModel
from train_entry.training.progress import LoopState
from train_entry.training.starting.replica import Replica
from train_entry.training.train_module import TrainModule, Update

_FILE_CHUNK = 64 << 20


def take_from_peers(replica: Replica, ranks: Ranks) -> LoopState | None:
    """Returns the state of the rank that is furthest, or None if no rank has one that is as far as the checkpoint."""
    output, writer = replica.output, replica.output.uploader.writer
    if not replica.module.strategy.survives_loss_of_peer:
        return None
    oldest_group = ranks.run_on_main(lambda: writer.first_group if writer else 0)
    if replica.loaded.context.is_sharded:
        _align_shards(replica, ranks, oldest_group)
    holdings = ranks.all_gather_values(_holding(replica))
    source, lacking = choose_source(holdings, oldest_group)
    position = holdings[source][0]
    if position == NO_POSITION:
        return None
    if ranks.run_on_main(lambda: writer is None and output.checkpointer.has_checkpoint_beyond(position)):
        return None
    _hand_over(replica, ranks, source, lacking)
    assert replica.state
    replica.state.saved_position = None  # a checkpoint of it may have been lost with the last leader
    output.best_model.export_if_missing()
    return replica.state


def _hand_over(replica: Replica, ranks: Ranks, source: int, lacking: list[int]) -> None:
    """Gives the `lacking` ranks the state of the `source` rank, and each node its best model.

    Nothing is applied until all has arrived, so a rank is left as it was if a peer is lost meanwhile.
    """
    module, best, is_lacking = replica.module, replica.output.best_model, ranks.rank in lacking
    records = ranks.broadcast_json(_records_of(replica), source)
    export = records["export"] and Export(**records["export"])
    best.is_from_peers = True
    folder = _share_export(best, export, ranks) if export else None
    tensors, layout = _broadcast_state(module, source, is_lacking) if lacking else ({}, None)
    ranks.barrier()  # no rank may count on a node that has yet to receive the best model

    if is_lacking:
        for name, weight in named_weights(module.strategy.state).items():
            weight.detach().copy_(tensors[name])
        module.optimizer.load_state_dict(unflatten_state(layout, tensors))
        module.record_last_update(records["update"] and Update(**records["update"]))
        _adopt_records(replica, records)
    best.replace(export, folder)


def _align_shards(replica: Replica, ranks: Ranks, oldest_group: int) -> None:
    """Brings the shards on each node to the same state, since a group may break when only some have ended a step."""
    module = replica.module
    source, lacking = choose_source(ranks.all_gather_values(_holding(replica)), oldest_group)
    records = ranks.broadcast_json(_records_of(replica), source)
    if records and ranks.rank in lacking and module.catch_up(records["update"] and Update(**records["update"])):
        _adopt_records(replica, records)
    if len(set(module.strategy.shards.all_gather_values(_holding(replica)))) > 1:  # a handover reached only some
        replica.state = None
        module.record_last_update(None)


def _holding(replica: Replica) -> tuple[int, int]:
    """Returns the state's position, and the group in which it last changed."""
    return replica.position, replica.state.group if replica.state else 0


def _records_of(replica: Replica) -> dict[str, Any] | None:
    """Returns all that a peer needs besides tensors and files, as JSON values, or None if the replica has no state."""
    if replica.state is None:
        return None
    checkpointer, best, update = replica.output.checkpointer, replica.output.best_model, replica.module.last_update
    return {
        "state": replica.state.to_stored(),
        "group": replica.state.group,
        "update": update and asdict(update),
        "backlog": asdict(replica.output.backlog),
        "export": best.export and asdict(best.export),
        "model": best.loaded.model_dump(),
        "saved_step": checkpointer.saved_step,
        "seconds_since_saved": time.monotonic() - checkpointer.saved_at,
    }


def _adopt_records(replica: Replica, records: dict[str, Any]) -> None:
    """Takes over what `_records_of` returned on a peer, once the weights are that peer's."""
    checkpointer, best = replica.output.checkpointer, replica.output.best_model
    replica.output.backlog, best.loaded = Backlog(**records["backlog"]), StoredModel(**records["model"])
    checkpointer.saved_step = records["saved_step"]
    checkpointer.saved_at = time.monotonic() - records["seconds_since_saved"]
    if (export := records["export"] and Export(**records["export"])) != best.export:
        best.replace(export, None)
    replica.adopt(LoopState.from_stored(records["state"]), records["group"])


def _broadcast_state(module: TrainModule, source: int, is_wanted: bool) -> tuple[dict[str, Tensor], Any]:
    """Returns `flatten_state` of the source's copy of the model, on the host. Tensors are kept only if `is_wanted`."""
    strategy = module.strategy
    replicas, sender = strategy.replicas, source // strategy.shards.world_size
    own, layout = flatten_state(strategy.state, module.optimizer) if replicas.rank == sender else ({}, None)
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
