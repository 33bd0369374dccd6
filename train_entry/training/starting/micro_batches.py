"""Settles the number of micro-batches and the token budget, which a run's first start chooses and the rest keep."""

from dataclasses import replace

from train_entry.console import log
from train_entry.context import DEFAULT_TOKEN_BUDGET
from train_entry.data.loads import PlanLoads
from train_entry.distributed.ranks import Ranks
from train_entry.models.memory.capacity import total_memory
from train_entry.models.memory.cutting import fitting_micro_batches, token_budget
from train_entry.models.memory.footprint import Footprint, in_gib
from train_entry.runs.starting.admission import check_process_count
from train_entry.training.progress import Progress
from train_entry.training.starting.replica import Replica
from train_entry.training.starting.session import Session


def settle_micro_batches(progress: Progress, replica: Replica, ranks: Ranks, session: Session) -> None:
    """Sets both in `progress`, and the budget in the context. This is a collective."""
    experiment, context = replica.loaded.experiment, replica.loaded.context
    given, footprint = experiment.train.micro_batches, footprint_of(replica, session)
    if footprint and not given and progress.step == 0:
        memory, least = min(ranks.all_gather_values(total_memory(context.device))), progress.micro_batches
        progress.micro_batches = ranks.run_on_main(lambda: _cut_to_fit(replica, footprint, memory, least, ranks))
    if progress.step == 0 or progress.token_budget is None or given not in (None, progress.micro_batches):
        progress.token_budget = _token_budget(replica, footprint, given or progress.micro_batches)
    context.token_budget = progress.token_budget

    if given:
        progress.micro_batches = given
    elif experiment.train.exact:
        check_process_count(experiment, ranks.world_size, progress.micro_batches)
        if replica.output.uploader.writer is None:
            log.info(
                "train.exact: to get these bits in another run, set train.micro_batches: %d.", progress.micro_batches
            )
    elif ranks.world_size > progress.micro_batches:
        log.info(
            "Notice: train.micro_batches rises from %d to %d, one for each process. "
            "The batches stay the same, but whatever is per micro-batch, such as dropout, falls differently.",
            progress.micro_batches,
            ranks.world_size,
        )
        progress.micro_batches = ranks.world_size


def footprint_of(replica: Replica, session: Session) -> Footprint | None:
    """Returns the model of a process's memory at the job's smallest size, or None if nothing is known of it."""
    if replica.sizes is None:
        return None
    loaded, shards = replica.loaded, replica.module.strategy.shards.world_size
    experiment, cluster = loaded.experiment, loaded.experiment.cluster_config
    if experiment.train.shard == "all" and cluster.is_elastic:
        shards = min(shards, cluster.fewest_nodes * cluster.procs)
    footprint = Footprint.of(experiment, replica.sizes, loaded.context.build, shards, session.node.world_size)
    return replace(footprint, is_stock=not loaded.task.adaptations.fast_path.is_on)


def _cut_to_fit(replica: Replica, footprint: Footprint, memory: int, least: int, ranks: Ranks) -> int:
    """Returns the number of micro-batches that fits in `memory`, and says so if that is more than `least`."""
    experiment, loads = replica.loaded.experiment, PlanLoads(replica.plan)
    processes = max(experiment.cluster_config.world_size, ranks.world_size)
    count = fitting_micro_batches(footprint, loads, memory, least, processes)
    place = "a GPU" if footprint.sizes.device == "cuda" else "this machine"
    if count > least:
        has_temperatures = experiment.distill and experiment.distill.temperature_schedule != "constant"
        log.info(
            "A step is cut into %s micro-batches of up to %s tokens, to fit in the %s of %s.%s",
            f"{count:,}",
            f"{loads.heaviest(count).tokens:,}",
            in_gib(memory),
            place,
            " Distillation's temperatures are set within each." if has_temperatures else "",
        )
    if (need := footprint.on_device(loads.heaviest(count) if count > least else loads.usual(count))) > memory:
        # The estimate errs upwards, so a refusal would stop some runs that fit.
        remedies = {
            "set train.gradient_checkpointing": not footprint.recomputes_all,
            "use fewer processes": footprint.sizes.device == "cpu" and footprint.processes > footprint.shards,
            "set train.shard over more GPUs": footprint.sizes.device == "cuda",
        }
        log.warning(
            "However a step is cut, training needs about %s, and %s has %s. If it runs out of memory, %s.",
            in_gib(need),
            place,
            in_gib(memory),
            ", or ".join([*filter(remedies.get, remedies), "lower data.max_length"]),
        )
    return count


def _token_budget(replica: Replica, footprint: Footprint | None, count: int) -> int:
    if replica.plan.lengths is None:
        return DEFAULT_TOKEN_BUDGET
    loads = PlanLoads(replica.plan)
    if footprint:
        return token_budget(footprint, loads.usual(count))
    return max(DEFAULT_TOKEN_BUDGET, loads.bound(count).tokens)  # of another model, only training shows what fits
