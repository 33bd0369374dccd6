"""Runs the checks that a group of processes makes together, and stores each result for the launcher to read."""

import faulthandler
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost, PodtrainError, whole_text
from train_entry.selftest.collectives import check_collective
from train_entry.selftest.comparison import check_fast_paths
from train_entry.selftest.machine import describe_machine
from train_entry.selftest.results import COLLECTIVES, TRAININGS, Result
from train_entry.selftest.training import check_training, measure_speed, train_references
from train_entry.selftest.workspace import Workspace

_STDERR = 2
_SECONDS_TO_TELL = 3


@dataclass
class Checker:
    """One process's part in the checks."""

    workspace: Workspace
    ranks: Ranks
    device: torch.device
    shares_gpu: bool = False
    """Whether all the processes are on one GPU."""

    def run_group_checks(self) -> None:
        """Runs `GROUP_CHECKS`. It goes on after a run that differs from one process's, and raises any error."""
        workspace, ranks, device = self.workspace, self.ranks, self.device
        gpus = 0 if device.type == "cpu" else 1 if self.shares_gpu else ranks.world_size
        self.run("start", partial(describe_machine, ranks, device, gpus))
        for name in COLLECTIVES:
            self.run(name, partial(check_collective, name, ranks, device))
        self.run("one process", partial(train_references, workspace, ranks, device))
        for training in TRAININGS:
            self.run(training, partial(check_training, workspace, training, ranks))
        self.run("fast path", lambda: check_fast_paths(workspace) if ranks.is_main else Result())
        if self.shares_gpu:
            self.run("speed", lambda: measure_speed(workspace, Ranks(), device) if ranks.is_main else Result())
        else:
            self.run("speed", partial(measure_speed, workspace, ranks, device))

    def run(self, check: str, action: Callable[[], Result]) -> None:
        """Stores the first rank's result once all ranks are through, or else the error of the first that failed."""
        # So that the log shows where each process hangs, even inside CUDA or NCCL, before the launcher gives up.
        faulthandler.dump_traceback_later(0.8 * self.workspace.check_seconds, file=_STDERR)
        try:
            result = action()
            self.ranks.barrier()
        except Exception as error:
            if isinstance(error, PeerLost):  # the peer's own error says more
                time.sleep(_SECONDS_TO_TELL)
            if self.workspace.result(check) is None:
                kind = "" if isinstance(error, PodtrainError) else f"{type(error).__name__}: "
                cause = f"rank {self.ranks.rank}: {kind}{whole_text(error)}"
                self.workspace.write_result(check, Result.of_error(cause))
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
        if self.ranks.is_main:
            self.workspace.write_result(check, result)
