"""Runs the checks on this machine, in process groups that are formed and aborted as those of a job's pods are.

There is a process for each GPU, and at least two. NCCL refuses two processes on one GPU, so those use gloo.
"""

import faulthandler
import gc
import importlib
import logging
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from train_entry.commands.requests import serve_request
from train_entry.commands.worker import exit_with
from train_entry.console import log_to_stderr
from train_entry.distributed import process_group
from train_entry.distributed.devices import choose_device
from train_entry.distributed.ranks import Ranks
from train_entry.gc_settings import collect_garbage_rarely
from train_entry.selftest.checks import Checker
from train_entry.selftest.collectives import check_collective, lose_last_rank
from train_entry.selftest.results import Result
from train_entry.selftest.workspace import Workspace
from train_entry.storage import Location
from train_entry.supervision.torchrun import threads_for_each
from train_entry.tasks.registry import task_class

_TIMEOUT_SECONDS = 3600
"""The launcher ends a check that hangs long before."""


def _serve(request: dict[str, Any]) -> None:
    collect_garbage_rarely()
    exit_with(os.getppid())
    # `train.exact` sets this too, but torch reads it only once, and here plain runs come first.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    root = Location(request["root"], request["endpoint"])
    workspace = Workspace(root, request["check_seconds"], request["precision"])
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    processes = max(2, gpus)
    workspace.write_inputs(processes)
    # A process that has used CUDA or a remote store cannot be forked. Otherwise forks save the imports.
    can_fork = sys.platform == "linux" and not gpus and root.is_local
    if can_fork:
        task_class("classification"), task_class("causal_lm"), importlib.import_module("torch._dynamo")
        gc.freeze()
    store = process_group.host_store()
    arguments = (workspace, processes, gpus, store.port)
    torch.multiprocessing.start_processes(_check, arguments, processes, start_method="fork" if can_fork else "spawn")


def _check(rank: int, workspace: Workspace, processes: int, gpus: int, port: int) -> None:
    faulthandler.enable(all_threads=False)
    exit_with(os.getppid())
    log_to_stderr(logging.INFO if rank == 0 else logging.ERROR)
    torch.set_num_threads(min(torch.get_num_threads(), threads_for_each(processes)))
    place = Ranks(rank, processes, local_rank=0 if gpus == 1 else rank)
    device = choose_device("auto", place.local_rank, processes)
    store = dist.TCPStore("127.0.0.1", port)

    def connect(number: int) -> Ranks:
        if gpus != 1:
            return process_group.connect(port, number, place, device, _TIMEOUT_SECONDS, lambda: False)
        dist.init_process_group("gloo", store=dist.PrefixStore(str(number), store), rank=rank, world_size=processes)
        return Ranks(rank, processes, timeout_seconds=_TIMEOUT_SECONDS)

    def regroup() -> Result:
        lose_last_rank(checker.ranks, device)
        store.set(f"free-{rank}", "")
        store.wait([f"free-{each}" for each in range(processes)])  # the lost rank must not free them by leaving
        process_group.disconnect(checker.ranks)
        checker.ranks = connect(2)
        check_collective("all-reduce", checker.ranks, device)
        return Result(detail="a stuck all-reduce was aborted, and the next group's sums are right")

    checker = Checker(workspace, connect(1), device, shares_gpu=gpus == 1)
    checker.run_group_checks()
    checker.run("regrouping", regroup)
    os._exit(0)  # as a worker does, since tearing down a process group can hang


if __name__ == "__main__":
    serve_request(_serve)
