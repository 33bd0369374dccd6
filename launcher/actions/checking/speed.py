"""`validate` says how evenly a step loads the processes: at each size of an elastic job, and on the job's GPUs."""

import math

from train_entry.config.experiment import Experiment

_LEAST_BUSY_SHARE = 0.75


def speed_by_size(experiment: Experiment, micro_batches: int) -> dict[int, float]:
    """Returns an elastic job's share of its full speed at each number of nodes, from its busiest process's load."""
    cluster = experiment.cluster_config
    if not cluster.is_elastic:
        return {}
    sizes = range(cluster.fewest_nodes, cluster.nodes + 1)
    loads = {nodes: math.ceil(micro_batches / (nodes * cluster.procs)) for nodes in sizes}
    return {nodes: loads[cluster.nodes] / load for nodes, load in loads.items()}


def idle_warnings(experiment: Experiment, micro_batches: int, usual_batch: int | None) -> list[str]:
    """Warns if the job's GPUs wait for the busiest of them in much of each step.

    `usual_batch` is the number of examples in a step, if that is known.
    """
    cluster, train = experiment.cluster_config, experiment.train
    if not (cluster.asks_for_gpus and usual_batch):
        return []
    gpus = cluster.world_size

    def busy_share(parts: int) -> float:
        return parts / (gpus * math.ceil(parts / gpus))

    if (share := busy_share(usual_batch)) < _LEAST_BUSY_SHARE:
        key, value = ("max_tokens", train.max_tokens) if train.max_tokens else ("batch_size", usual_batch)
        cause = f"train.{key} is {value:,}" + (f", or about {usual_batch:,} examples" if train.max_tokens else "")
        even = math.ceil(value * gpus * math.ceil(usual_batch / gpus) / usual_batch)
        remedy = f"The batch is that of all GPUs together. Raise it to {even:,}, or use fewer GPUs."
    elif (share := busy_share(min(micro_batches, usual_batch))) < _LEAST_BUSY_SHARE:
        cause, remedy = f"train.micro_batches is {micro_batches:,}", f"Make it a multiple of {gpus:,}."
    else:
        return []
    return [f"{cause}, which leaves the job's {gpus:,} GPUs idle {1 - share:.0%} of the time. {remedy}"]
