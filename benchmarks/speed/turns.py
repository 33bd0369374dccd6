"""Runs commands in turn, a second at a time, each on a clock of its own.

A shared machine's speed drifts by tens of percent within a minute. With turns this short, the drift hits all alike.
"""

import contextlib
import os
import re
import selectors
import subprocess
import time
from collections.abc import Mapping, Sequence

import psutil

from benchmarks.speed.memory import joint_peak, peak_of

TURN_SECONDS = 1.0


class Runner:
    def __init__(self, command: Sequence[object], environment: Mapping[str, str] | None = None) -> None:
        self.command = [str(word) for word in command]
        self.environment = os.environ | dict(environment or {})
        self.seconds = 0.0
        self.lines: list[tuple[float, str]] = []
        """What it printed, and when by its own clock."""
        self.peaks: dict[int, int] = {}
        """Each of its processes' highest resident memory, in bytes."""
        self.joint_peak = 0
        """The highest resident memory of all its processes together, with each page counted once."""
        self._measured_at = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._unfinished = b""

    def times_of(self, pattern: str) -> list[float]:
        return [seconds for seconds, line in self.lines if re.match(pattern, line)]

    def take_turn(self, seconds: float) -> bool:
        """Returns whether there is more to do."""
        for process in reversed(self._family()):  # children first, or a supervisor would find its workers frozen
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        started = time.perf_counter()
        self._process = self._process or subprocess.Popen(
            self.command, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        goes_on = self._listen(started, seconds)
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        self.seconds += time.perf_counter() - started
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            self._measure_memory()
        if not goes_on and self._process.returncode:
            raise RuntimeError("\n".join([f"{self.command} failed:", *(line for _, line in self.lines[-30:])]))
        return goes_on

    def run_alone(self) -> None:
        """Runs the command to its end without pauses. If that is interrupted, the error shows its last lines."""
        try:
            while self.take_turn(3600):
                pass
        except KeyboardInterrupt as error:
            error.add_note("\n".join(line for _, line in self.lines[-30:]))
            raise
        finally:
            self.kill()

    def kill(self) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _listen(self, started: float, seconds: float) -> bool:
        assert self._process and self._process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            while (left := started + seconds - time.perf_counter()) > 0 and selector.select(left):
                chunk = os.read(self._process.stdout.fileno(), 1 << 16)
                if not chunk:
                    self._process.wait()
                    return False
                *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
                now = self.seconds + time.perf_counter() - started
                self.lines += [(now, line.decode(errors="replace")) for line in lines]
        return True

    def _measure_memory(self) -> None:
        peaks = {process: peak for process in self._family() if (peak := peak_of(process))}
        self.peaks |= {process.pid: peak for process, peak in peaks.items()}
        if sum(peaks.values()) > 1.005 * self._measured_at:  # reading every mapping is slow
            self.joint_peak = max(self.joint_peak, joint_peak(list(peaks)))
            self._measured_at = sum(peaks.values())

    def _family(self) -> list[psutil.Process]:
        if self._process is None or self._process.returncode is not None:
            return []
        head = psutil.Process(self._process.pid)
        return [head, *head.children(recursive=True)]


def run_in_turn(runners: Sequence[Runner], progress: str | None = None) -> None:
    """The next turn goes to whichever has printed the fewest `progress` lines, and then has run the least."""
    left = list(runners)
    try:
        while left:
            runner = min(left, key=lambda each: (len(each.times_of(progress)) if progress else 0, each.seconds))
            if not runner.take_turn(TURN_SECONDS):
                left.remove(runner)
    finally:
        for runner in runners:
            runner.kill()
