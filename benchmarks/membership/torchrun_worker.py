"""The peer's worker: DistributedDataParallel, with a synchronous checkpoint.

Its collectives time out after 10 s, which is podtrain's limit on silence.
"""

import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

CHECKPOINT_STEPS = 10


def train(checkpoint: Path, step_seconds: float) -> None:
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 500))
    optimizer, step = torch.optim.AdamW(model.parameters()), 0
    if checkpoint.exists():
        weights, state, step = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    while True:
        time.sleep(step_seconds)
        optimizer.zero_grad()
        model(torch.rand(8, 2)).square().mean().backward()
        optimizer.step()
        step += 1
        if dist.get_rank() == 0:
            print(f"\nstep {step}/0 at {time.time()} on {dist.get_world_size()}", flush=True)
            if step % CHECKPOINT_STEPS == 0:
                torch.save([model.state_dict(), optimizer.state_dict(), step], checkpoint.with_suffix(".tmp"))
                checkpoint.with_suffix(".tmp").replace(checkpoint)


if __name__ == "__main__":
    train(Path(sys.argv[1]), float(sys.argv[2]))
