"""Waits for the checks that other processes make, and gives up on one that hangs."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar

from launcher.actions.selftest.report import Report
from train_entry.errors import PodtrainError
from train_entry.selftest.workspace import Workspace

T = TypeVar("T")

START_SECONDS = 600
"""The least time that processes get to start, which includes a queue and the pull of an image."""


class CheckFailed(PodtrainError):
    """The check that is under way has failed, and no later one can run."""


class Processes(Protocol):
    """The processes that make the checks."""

    poll_seconds: float

    def ending(self) -> str | None:
        """Returns how they have ended, or None if they still run."""

    def obstacle(self) -> str | None:
        """Returns what keeps them from running, if that is known."""


def wait_for(find: Callable[[], T | None], processes: Processes, seconds: float) -> T:
    """Returns what `find` returns, once it does. Raises `CheckFailed` if the processes end or the time is up."""
    deadline = time.monotonic() + seconds
    while (found := find()) is None:
        if ending := processes.ending():
            if (found := find()) is None:  # they may have left it just before their end
                raise CheckFailed(ending)
            break
        if time.monotonic() > deadline:
            cause = processes.obstacle() or "It hangs, and the log shows where."
            raise CheckFailed(f"no result after {seconds:g} s (--timeout). {cause}")
        time.sleep(processes.poll_seconds)
    return found


def follow(checks: Sequence[str], workspace: Workspace, processes: Processes, report: Report) -> None:
    """Adds the result of each check to the report as it comes."""
    for check in checks:
        seconds = max(workspace.check_seconds, START_SECONDS if check == "start" else 0)
        result = wait_for(partial(workspace.result, check), processes, seconds)
        if result.ends_test:
            time.sleep(1)  # for the traceback to reach the log
            processes.ending()
            raise CheckFailed(result.detail)
        report.add(check, result)
