"""Times how long podtrain's loop stands still for a sharded checkpoint.

Usage: torchrun -m benchmarks.sharding.stall EXPERIMENT URL
"""

import sys
import time

import torch
import torch.distributed as dist

from train_entry import Trainer, load_experiment

ROUNDS = 2


def report_stall(name: str, seconds: float) -> None:
    """Prints the longest of the ranks' times, since the next step waits for all of them."""
    longest = torch.tensor(seconds)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"stall of {name}: {float(longest):.2f} s", flush=True)


def main(file: str, url: str) -> None:
    keys = {"output": url, "train.max_steps": 100, "train.batch_size": 2, "checkpoint.keep": 1}
    with Trainer(load_experiment(file, keys)) as trainer:
        loop = trainer._loop  # the stall is a part of the loop that the API does not time
        loop.train_step()
        for _ in range(ROUNDS):
            loop.state.progress.step += 1
            dist.barrier()
            started = time.perf_counter()
            loop.checkpoint()
            seconds = time.perf_counter() - started
            loop.output.uploader.flush()
            report_stall("podtrain", seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
