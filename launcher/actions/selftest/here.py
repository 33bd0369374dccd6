"""Runs a self-test's checks on this machine."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from launcher.actions.selftest.following import START_SECONDS, CheckFailed, follow, wait_for
from launcher.actions.selftest.report import Report
from train_entry.loading import load_experiment
from train_entry.selftest.comparison import compare_with_one_process
from train_entry.selftest.results import GROUP_CHECKS
from train_entry.selftest.workspace import Workspace
from train_entry.supervision.exit_status import how_it_ended
from train_entry.supervision.topology import Topology
from train_entry.supervision.torchrun import worker_environment

CHECKS = (*GROUP_CHECKS, "regrouping", "podtrain run")
_SUPERVISED = "decoder, exact sharded"


def check_here(workspace: Workspace, report: Report, scratch: Path) -> None:
    """Starts processes twice: for the checks of a group, and as `podtrain run` with its supervisor and torchrun."""
    request = {"root": workspace.root.url, "endpoint": workspace.root.endpoint}
    arguments = json.dumps(request | {"check_seconds": workspace.check_seconds, "precision": workspace.precision})
    # The number of GPUs is not known yet. Only the count of CPU threads depends on it, and the processes lower that.
    environment = worker_environment(Topology(2), load_experiment(workspace.experiment("any", "decoder", 2)))
    with _started(["train_entry.selftest.local", arguments], environment, scratch, report) as program:
        follow(CHECKS[:-1], workspace, program, report)

    facts = report.facts
    file, processes = scratch / "experiment.yaml", facts["gpus"] or facts["processes"]
    values = workspace.experiment("podtrain run", _SUPERVISED, facts["processes"])
    file.write_text(json.dumps(values | {"cluster": {"max_failures": 1}}), encoding="utf-8")
    with _started(["launcher", "run", str(file), f"--procs={processes}"], os.environ, scratch, report) as program:
        if wait_for(program.process.poll, program, max(workspace.check_seconds, START_SECONDS)):
            raise CheckFailed(program.ending())
    report.add("podtrain run", compare_with_one_process(workspace, "podtrain run", _SUPERVISED, processes))


@dataclass
class _Program:
    process: subprocess.Popen[bytes]
    log: Path
    poll_seconds: float = 0.1

    def ending(self) -> str | None:
        if (code := self.process.poll()) is None:
            return None
        last_line = next(filter(None, reversed(self.log_lines())), "")
        return f"the processes' parent {how_it_ended(code)}. {last_line}".strip()

    def obstacle(self) -> None:
        return None

    def log_lines(self) -> list[str]:
        return self.log.read_text(encoding="utf-8", errors="replace").splitlines()


@contextlib.contextmanager
def _started(module: list[str], environment: Mapping[str, str], scratch: Path, report: Report) -> Iterator[_Program]:
    """Runs a module for the time of the block, with its temporary files and its cache in `scratch`."""
    own = {"TMPDIR": str(scratch), "PODTRAIN_CACHE": str(scratch / "cache"), "HF_HUB_OFFLINE": "1"}
    own["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with (log := scratch / "log").open("ab") as output:
        # In a session of its own, so that Ctrl-C reaches only this process.
        process = subprocess.Popen(
            [sys.executable, "-uP", "-m", *module],
            env={**environment, **own},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    program = _Program(process, log)
    try:
        yield program
    finally:
        _kill_with_descendants(process)
        report.log_lines = program.log_lines()


def _kill_with_descendants(process: subprocess.Popen[bytes]) -> None:
    """Returns once none of them can write to the store any more."""
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for each in descendants:
        with contextlib.suppress(psutil.Error):
            each.kill()
    process.wait()
