"""The peer: transformers' own model under `fully_shard`, with the shortest loop that trains it.

Usage: torchrun -m benchmarks.sharding.bare_fsdp2 FOLDER STEPS [URL]. With a URL, it then times its checkpoints there.
"""

import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from benchmarks.sharding.stall import ROUNDS, report_stall
from benchmarks.sharding.workload import LEARNING_RATE, LENGTH


def main(folder: Path, steps: int, url: str | None) -> None:
    dist.init_process_group("gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32).train()
    for block in [*model.model.layers, model]:
        fully_shard(block)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    for step in range(1, steps + 1):
        ids = torch.randint(model.config.vocab_size, (1, LENGTH))
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}/{steps}", flush=True)
    if url:
        _time_checkpoints(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), url)
    dist.destroy_process_group()


def _time_checkpoints(state: dict[str, Any], url: str) -> None:
    dist.barrier()
    started = time.perf_counter()
    dcp.save(state, storage_writer=FsspecWriter(f"{url}/save", sync_files=False))
    report_stall("save", time.perf_counter() - started)

    # Its fastest setting on CPU: one stager for all checkpoints, so that it can keep its memory.
    options = StagingOptions(
        use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
    )
    stager = DefaultStager(options)
    for number in range(ROUNDS):
        writer = FsspecWriter(f"{url}/async-{number}", sync_files=False)
        dist.barrier()
        started = time.perf_counter()
        upload = dcp.async_save(state, storage_writer=writer, async_stager=stager)
        seconds = time.perf_counter() - started
        upload.result()
        report_stall("async_save", seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] if len(sys.argv) > 3 else None)
