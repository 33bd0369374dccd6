"""`load` is what a pod can do before it meets its peers."""

import pytest
import torch.distributed as dist

from tests.support.processes import on_ranks
from train_entry import Trainer
from train_entry.training import trainer


def count_collectives_in_load(values):
    """Returns the number of collectives within `load` and those of the whole start."""
    load, counts, calls = trainer.load, [], []
    for name in ("all_reduce", "broadcast", "all_gather"):
        real = getattr(dist, name)
        setattr(dist, name, lambda *arguments, real=real, **options: (calls.append(1), real(*arguments, **options))[1])

    def counted(*arguments):
        before = len(calls)
        loaded = load(*arguments)
        counts.append(len(calls) - before)
        return loaded

    trainer.load = counted
    Trainer(values).close()
    return counts, len(calls)


@pytest.mark.parametrize("task", ["probe", "distillation"])  # these share work out over the ranks
def test_loading_has_no_collective(make, task):
    for within_load, in_all in on_ranks(2, count_collectives_in_load, make(task)):
        assert within_load == [0] and in_all > 0
