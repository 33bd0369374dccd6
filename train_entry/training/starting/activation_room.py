"""Decides how much memory a run with `train.gradient_checkpointing: true` spends on not recomputing layers."""

from train_entry.console import log
from train_entry.data.loads import PlanLoads
from train_entry.models.memory.capacity import free_memory, freed_memory, total_memory
from train_entry.models.memory.cutting import room_for_activations
from train_entry.models.memory.footprint import in_gib
from train_entry.runs.folder import RunFolder
from train_entry.training.starting.micro_batches import footprint_of
from train_entry.training.starting.replica import Replica
from train_entry.training.starting.session import Session


def give_room(replica: Replica, micro_batches: int, session: Session) -> None:
    """Gives the layers the spare memory for their activations, once in a process.

    It is called after a step, which has made the optimizer's state and has shown what the estimate leaves out.
    """
    recomputation, device = replica.loaded.task.adaptations.recomputation, replica.loaded.context.device
    if recomputation and recomputation.room is None and (footprint := footprint_of(replica, session)):
        heaviest = PlanLoads(replica.plan).heaviest(micro_batches)
        memory = total_memory(device), free_memory(device), freed_memory(device)
        recomputation.room = room_for_activations(footprint, heaviest, *memory)
        log.info("Layers are recomputed beyond %s of activations in a process.", in_gib(recomputation.room))


def take_room_after_crash(replica: Replica, session: Session) -> None:
    """Has every layer recomputed if the last attempt crashed, perhaps for lack of memory. This is a collective."""
    loaded = replica.loaded
    if not (recomputation := loaded.task.adaptations.recomputation):
        return
    attempts = RunFolder(loaded.experiment.output).attempts
    if loaded.context.ranks.run_on_main(lambda: (attempt := attempts.read(session.attempt_id)) and attempt.failures):
        recomputation.room = 0
        log.info("The last attempt crashed, so every layer is recomputed, in case memory ran out.")
