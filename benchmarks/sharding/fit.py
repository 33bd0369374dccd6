"""One of two ranks that train an experiment with podtrain's own loop, and print each step as the peer does.

Usage: python -m benchmarks.sharding.fit EXPERIMENT STEPS, with torchrun's variables.
"""

import sys
from collections.abc import Mapping

import torch.distributed as dist

from train_entry import Callback, Trainer, load_experiment


class PrintSteps(Callback):
    def on_step(self, trainer: Trainer, step: int, losses: Mapping[str, float]) -> None:
        if dist.get_rank() == 0:
            print(f"step {step}/{trainer.experiment.train.max_steps}", flush=True)


def main(file: str, steps: int) -> None:
    Trainer(load_experiment(file, {"train.batch_size": 2, "train.max_steps": steps}), callbacks=[PrintSteps()]).fit()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
