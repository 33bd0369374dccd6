"""Hands the state of the rank that is furthest to those that lack it, when a job's processes form a new group."""

import contextlib
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from train_entry.checkpointing.best_model import BestModel, Export
from train_entry.checkpointing.output import RunOutput
from train_entry.checkpointing.state import flatten_state, named_weights, unflatten_state
from train_entry.distributed.ranks import Ranks
from train_entry.membership.choice import choose_source
from train_entry.runs.groups import NO_POSITION
from train_entry.runs.history import Backlog
from train_entry.runs.weights.best_model import StoredModel
from train_entry.training.progress import LoopState
from train_entry.training.starting.replica import Replica
from train_entry.training.starting.transfers import FlatState, Transfers, plan_transfers
from train_entry.training.train_module import Update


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
    if lacking:
        _drop_checkpointed_export(output, ranks)
    _hand_over(replica, ranks, source, lacking)
    assert replica.state
    replica.state.saved_position = None  # a checkpoint of it may have been lost with the last leader
    output.best_model.export_if_missing()
    return replica.state


def _hand_over(replica: Replica, ranks: Ranks, source: int, lacking: list[int]) -> None:
    """Gives the `lacking` ranks the state of the `source` rank, and each node its best model.

    Nothing is applied until all has arrived, so no rank is left with a mixed state if a peer is lost meanwhile.
    """
    module, best, device = replica.module, replica.output.best_model, replica.loaded.context.device
    records = ranks.broadcast_json(_records_of(replica), source)
    export = records["export"] and Export(**records["export"])
    best.is_from_peers = True
    with contextlib.ExitStack() as undo:
        folder = _share_export(best, export, ranks, device, undo) if export else None
        state = _share_state(replica, ranks, lacking)
        ranks.barrier()  # no rank may count on a node that has yet to receive the best model
        undo.pop_all()

    if state and ranks.rank in lacking:
        for name, weight in named_weights(module.strategy.state).items():
            weight.detach().copy_(state.tensors[name].detach())
        module.optimizer.load_state_dict(unflatten_state(state.layout, state.tensors))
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
        _forget_state(replica)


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


def _share_state(replica: Replica, ranks: Ranks, lacking: list[int]) -> FlatState | None:
    """Sends the state to the `lacking` ranks, and returns it on those and on their senders."""
    module, strategy = replica.module, replica.module.strategy
    replicas, shards = strategy.replicas, strategy.shards.world_size
    receivers = sorted({rank // shards for rank in lacking})
    holders = [copy for copy in range(replicas.world_size) if copy not in receivers]
    transfers, state = Transfers(replicas, replica.loaded.context.device), None
    for sender, receiver in plan_transfers(holders, receivers):
        if replicas.rank == sender:
            state = state or FlatState.of(*flatten_state(strategy.state, module.optimizer))
            transfers.send_state(state, receiver)
        elif replicas.rank == receiver:
            # An older state is the furthest if the senders are lost now. So each node keeps one copy of it, and that
            # copy's ranks hold the new state on the host, since a GPU has no room for both.
            if replica.state and ranks.local_rank >= shards:
                _forget_state(replica)
            state = transfers.receive_state(named_weights(strategy.state), sender, replica.state is not None)
    return state


def _forget_state(replica: Replica) -> None:
    replica.state = None
    replica.module.record_last_update(None)
    replica.module.optimizer.state.clear()


def _drop_checkpointed_export(output: RunOutput, ranks: Ranks) -> None:
    """Drops the best model's local files once a checkpoint has it, so that no newcomer needs to receive them.

    The ranks then refer to the stored files, as after a resume from that checkpoint.
    """
    best, writer = output.best_model, output.uploader.writer

    def find() -> list[dict[str, Any]] | None:
        if not (writer and best.export and (manifest := writer.folder.checkpoints.newest())):
            return None
        has_export = manifest.attempt == writer.attempt_id and manifest.model.step == best.export.step
        return [asdict(best.export), manifest.model.model_dump()] if has_export and manifest.model.files else None

    if (found := ranks.run_on_main(find)) and best.export == Export(**found[0]):
        best.loaded = StoredModel(**found[1])
        best.replace(None, None)


def _share_export(
    best: BestModel, export: Export, ranks: Ranks, device: torch.device, undo: contextlib.ExitStack
) -> Path | None:
    """Returns a folder with the files of `export` on each node's first rank, if any node has them.

    `undo` removes a folder that was received.
    """
    folder = best.folder if best.export == export else None
    states = ranks.all_gather_values((folder is not None, ranks.local_rank == 0 and folder is None))
    holders = [rank for rank, (has, _) in enumerate(states) if has]
    lacking = [rank for rank, (_, lacks) in enumerate(states) if lacks and holders]
    transfers = Transfers(ranks, device)
    for sender, receiver in plan_transfers(holders, lacking):
        if ranks.rank == receiver:
            folder = best.new_folder()
            undo.callback(shutil.rmtree, folder)
            transfers.receive_folder(folder, sender)
        elif folder and ranks.rank == sender:
            transfers.send_folder(folder, receiver)
    return folder
