"""Gives all the ranks of a new group the state of the one that is furthest."""

from typing import Any

from train_entry.checkpointing.handover import adopt_records, hand_over, records_of
from train_entry.distributed.ranks import Ranks
from train_entry.membership.choice import choose_source
from train_entry.runs.groups import NO_POSITION
from train_entry.training.progress import LoopState
from train_entry.training.starting.replica import Replica


def take_from_peers(replica: Replica, ranks: Ranks) -> LoopState | None:
    """Returns the state of the rank that is furthest, or None if no rank has one that is as far as the checkpoint."""
    output, module, writer = replica.output, replica.module, replica.output.uploader.writer
    if not module.strategy.survives_loss_of_peer:
        return None
    oldest_group = ranks.run_on_main(lambda: writer.first_group if writer else 0)
    if replica.loaded.context.is_sharded:
        _make_copies_whole(replica, ranks, oldest_group)
    holdings, state = ranks.all_gather_values(_holding(replica)), replica.state
    source, lacking = choose_source(holdings, oldest_group)
    position = holdings[source][0]
    if position == NO_POSITION:
        return None
    if ranks.run_on_main(lambda: writer is None and output.checkpointer.has_checkpoint_beyond(position)):
        return None
    update = ranks.all_gather_values(module.last_update)[source]
    if stored := hand_over(output, state.to_stored() if state else None, source, lacking):
        module.record_last_update(update)
        state = replica.adopt(LoopState.from_stored(stored), holdings[source][1])
    assert state
    state.saved_position = None  # a checkpoint of it may have been lost with the last leader
    output.best_model.export_if_missing()
    return state


def _make_copies_whole(replica: Replica, ranks: Ranks, oldest_group: int) -> None:
    """Brings the ranks of each pod to one state, since a group may break when only some have ended a step."""
    module, state = replica.module, replica.state
    holdings = ranks.all_gather_values(_holding(replica))
    source, lacking = choose_source(holdings, oldest_group)
    own: Any = None
    if state and ranks.rank == source:
        own = records_of(replica.output, state.to_stored()), module.last_update
    if (sent := ranks.all_gather_values(own)[source]) and ranks.rank in lacking and module.catch_up(sent[1]):
        adopt_records(replica.output, sent[0])
        replica.adopt(LoopState.from_stored(sent[0]["progress"]), holdings[source][1])
    if len(set(module.strategy.shards.all_gather_values(_holding(replica)))) > 1:  # a handover reached only some
        replica.state = None
        module.record_last_update(None)


def _holding(replica: Replica) -> tuple[int, int]:
    """Returns the state's position, and the group in which it last changed."""
    return replica.position, replica.state.group if replica.state else 0
