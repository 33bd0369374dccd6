"""Checks the values of the collectives and measures them, and checks that a stuck one can be aborted."""

import threading
import time

import torch

from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost, TrainingError
from train_entry.selftest.results import Result

MEGABYTES = {"cpu": 4, "cuda": 256}
_ROUNDS = 5
_STUCK_SECONDS = 0.5


def check_collective(name: str, ranks: Ranks, device: torch.device) -> Result:
    """Returns the bus bandwidth as NCCL's own tests count it, which does not depend on the number of ranks."""
    rank, count = ranks.rank, ranks.world_size
    # Small whole numbers, whose sums are exact in any order. Row r is what comes from rank r, or goes to it.
    pattern = (torch.arange(MEGABYTES[device.type] * 10**6 // 4 // count, device=device) % 1021).float()
    row = torch.arange(count, device=device).float()[:, None]
    if name == "all-reduce":
        sent, expected = pattern + row + rank, count * (pattern + row) + count * (count - 1) // 2
    elif name == "all-gather":
        sent, expected = pattern + rank, pattern + row
    else:
        sent, expected = pattern + rank * count + row, pattern + row * count + rank
    sent, expected, seconds = sent.flatten(), expected.flatten(), []

    for _ in range(_ROUNDS):  # the first one connects
        found = sent.clone() if name == "all-reduce" else torch.full_like(expected, -1)
        found[0].item()  # which waits for the device
        ranks.barrier()
        started = time.perf_counter()
        if name == "all-reduce":
            ranks.start_all_reduce(found).wait()
        else:
            (ranks.start_all_gather if name == "all-gather" else ranks.start_all_to_all)(found, sent).wait()
        found[0].item()
        seconds.append(time.perf_counter() - started)
        if wrong := int((found != expected).sum()):
            raise TrainingError(f"the {name} gave {wrong:,} wrong values among {len(expected):,}")

    if count == 1:
        return Result(result="not run", detail="there is one process")
    moved = (2 if name == "all-reduce" else 1) * (count - 1) / count * expected.nbytes
    speed = moved / min(ranks.all_gather_values(min(seconds))) / 1e9
    return Result(detail=f"{speed:,.2f} GB/s, with {MEGABYTES[device.type]} MB", figures={"gb_per_second": speed})


def lose_last_rank(ranks: Ranks, device: torch.device) -> None:
    """Leaves all ranks but the last stuck in collectives that it never joins, and aborts those from another thread.

    A job's survivors do that when a pod is lost. With `shard: node` they are in two communicators at once, as here.
    """
    count, everyone = ranks.world_size, list(range(ranks.world_size))
    half = ranks.split([everyone[: count // 2], everyone[count // 2 :]] if count > 2 else [everyone])
    tensors = {group: torch.ones(1 << 16, device=device) for group in (half, ranks)}
    for group, tensor in tensors.items():
        group.all_reduce(tensor)
    ranks.barrier()
    if ranks.rank == count - 1:
        return
    abort = threading.Timer(_STUCK_SECONDS, ranks.abort)
    abort.start()
    try:
        for pending in [group.start_all_reduce(tensor) for group, tensor in tensors.items()]:
            pending.wait()
    except PeerLost:
        return
    finally:
        abort.join()
    raise TrainingError("an all-reduce that a rank had never joined returned as if it were complete")
