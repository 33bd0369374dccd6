"""Runs one node's share of a prediction. The first node also waits for the others, and writes the output."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from train_entry.commands.prediction.joining import join_parts
from train_entry.commands.prediction.parts import Parts, Plan
from train_entry.commands.prediction.work import Work
from train_entry.console import ProgressLog, log
from train_entry.errors import InputError, PodtrainError
from train_entry.storage.code_archive import inherited_folders
from train_entry.storage.scratch import scratch_folder
from train_entry.supervision.exit_status import how_it_ended
from train_entry.supervision.topology import Topology
from train_entry.supervision.torchrun import ALLOCATOR, threads_for_each

_POLL_SECONDS = 0.02
_LISTING_SECONDS = 2

Process = subprocess.Popen[bytes]


@contextlib.contextmanager
def waiting_workers(count: int) -> Iterator[list[Process]]:
    """Starts the node's processes, which make their slow imports and then wait for `predict_share`."""
    with contextlib.ExitStack() as running:
        workers = []
        for _ in range(count):
            workers.append(running.enter_context(_start(count)))
            running.callback(workers[-1].kill)
        yield workers


def predict_share(work: Work, values: dict[str, Any], topology: Topology, workers: list[Process], is_pod: bool) -> None:
    """Predicts the parts that fall to this node and are missing. `values` are the experiment's."""
    parts, plan = work.parts, work.plan
    missing = parts.missing(plan)
    if done := plan.count - len(missing):
        log.info("%s of the %s parts are finished already.", f"{done:,}", f"{plan.count:,}")
    first = topology.node * topology.procs
    busy = {number % topology.world_size for number in missing}
    with scratch_folder() as scratch, contextlib.ExitStack() as running:
        # Beside the parts, the encoded data outlives an interruption, and pods can share it.
        cache = parts.folder / "cache" / plan.work if is_pod or parts.folder.is_local else scratch / "cache"
        request: dict[str, Any] = {"work": work.model_dump(), "experiment": values, "cache": str(cache)}
        request |= {"processes": topology.world_size, "code": [folder.url for folder in inherited_folders()]}
        assigned = []
        for local_rank, worker in enumerate(workers):
            running.callback(worker.wait)  # before the scratch folder goes
            running.callback(worker.kill)
            if first + local_rank in busy:
                _assign(worker, request | {"rank": first + local_rank, "local_rank": local_rank})
                assigned.append(worker)
            else:
                worker.kill()
        _wait(assigned, parts, plan, topology)
    if topology.node == 0:
        join_parts(lambda: parts.contents(plan), parts.output, work.overwrite)
        parts.remove()
        log.info("Wrote %s rows to %s.", f"{plan.rows:,}", parts.output)


def _start(processes: int) -> Process:
    threads = os.environ.get("OMP_NUM_THREADS") or str(threads_for_each(processes))
    environment = ALLOCATOR | {"OMP_NUM_THREADS": threads, "RAYON_NUM_THREADS": threads} | os.environ
    command = [sys.executable, "-P", "-m", "train_entry.commands.prediction.process"]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE)


def _assign(worker: Process, request: dict[str, Any]) -> None:
    assert worker.stdin
    with contextlib.suppress(BrokenPipeError), worker.stdin:  # `_wait` tells why it has died
        worker.stdin.write(json.dumps(request).encode())


def _wait(workers: list[Process], parts: Parts, plan: Plan, topology: Topology) -> None:
    """Waits for this node's processes and, on the first node, for the parts of all others."""
    is_first_node = topology.node == 0
    progress, listed_at = ProgressLog(), time.monotonic()
    while True:
        codes = [worker.poll() for worker in workers]
        if code := next(filter(None, codes), None):
            cause = how_it_ended(code) if code < 0 else "failed"
            kind = InputError if code == InputError.exit_code else PodtrainError
            raise kind(f"A process that predicts {cause}. The finished parts stay in {parts.folder}.")
        is_busy = None in codes
        if not is_busy or time.monotonic() - listed_at > _LISTING_SECONDS:
            if parts.plan() != plan:
                if is_first_node:
                    raise PodtrainError(f"{parts.folder} was removed, or taken for another prediction.")
                return
            missing, listed_at = parts.missing(plan), time.monotonic()
            lagging_nodes = {number % topology.world_size // topology.procs for number in missing}
            if not is_busy and topology.node in lagging_nodes:
                raise PodtrainError(f"A process ended before it had written its parts to {parts.folder}.")
            if not is_busy and not (is_first_node and missing):
                return
            progress.update("%s of %s parts are finished.", f"{plan.count - len(missing):,}", f"{plan.count:,}")
        time.sleep(_POLL_SECONDS if is_busy else _LISTING_SECONDS)
