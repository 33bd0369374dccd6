"""Runs steps one after another, each in its own process with a time limit, and writes the report.

It imports only the standard library, so that a missing package fails a step and still leaves a report.
"""

import contextlib
import os
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    seconds: float
    """The time limit."""


@dataclass(frozen=True)
class Result:
    verdict: str
    seconds: float = 0.0
    output: str = ""

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"


def run_steps(steps: Sequence[Step], report: Path, total_seconds: float, environment: Mapping[str, str]) -> bool:
    """Runs every step that `total_seconds` leaves time for, and returns whether all of them passed.

    The report is written again after each step, so that it survives the end of a machine's lease.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump of a step would take minutes
    environment = {**environment, "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    deadline = time.monotonic() + total_seconds
    results = {step.name: Result("not run") for step in steps}
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(_report(results), encoding="utf-8")
    for step in steps:
        if (limit := min(step.seconds, deadline - time.monotonic())) <= 0:
            break
        print(f"== {step.name}", flush=True)
        results[step.name] = _run(step.command, limit, environment)
        report.write_text(_report(results), encoding="utf-8")
        print(results[step.name].output, end="\n\n", flush=True)
    print(f"{_summary(results)}\n\nThe report is {report}.", flush=True)
    return all(result.passed for result in results.values())


def _run(command: Sequence[str], limit: float, environment: Mapping[str, str]) -> Result:
    started = time.monotonic()
    # The output goes to a file, because a process that the step leaves behind would hold a pipe open.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            code = process.wait(limit)
            verdict = "passed" if code == 0 else f"FAILED with exit code {code}"
        except subprocess.TimeoutExpired:
            verdict = f"FAILED: stopped after {limit:.0f} s"
        finally:
            _stop(process)
        output.seek(0)
        return Result(verdict, time.monotonic() - started, output.read().strip("\n"))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ends a step's process group, in a way that shows where it hung.

    On SIGINT, Python prints a traceback and pytest its failures so far. A process that waits inside CUDA or NCCL
    does not react to that, but on SIGABRT faulthandler prints its stacks.
    """
    for number in (signal.SIGINT, signal.SIGABRT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_SECONDS)


def _summary(results: Mapping[str, Result]) -> str:
    rows = [f"| {name} | {result.verdict} | {result.seconds:.0f} |" for name, result in results.items()]
    return "\n".join(["| Step | Result | Seconds |", "|---|---|---|", *rows])


def _report(results: Mapping[str, Result]) -> str:
    sections = [f"## {name}\n\n````\n{result.output}\n````" for name, result in results.items() if result.output]
    return "\n\n".join(["# GPU check", _summary(results), *sections]) + "\n"
