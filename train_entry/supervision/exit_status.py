"""Records and describes the return codes of processes that ended without reporting why."""

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path


def how_it_ended(returncode: int) -> str:
    """Returns what happened to a process, to follow its name. As in `subprocess`, a negative code is a signal."""
    if returncode >= 0:
        return f"exited with code {returncode}"
    if returncode == -signal.SIGKILL:
        return "was killed, possibly out of memory (SIGKILL)"
    names = {each.value: each.name for each in signal.Signals}
    return f"was ended by {names.get(-returncode, f'signal {-returncode}')} ({signal.strsignal(-returncode)})"


def record_returncodes(folder: Path) -> None:
    """Writes the return code of each child of this process to `folder`, as soon as the child ends.

    torchrun would tell it only once all the other workers have ended too. Call this before any thread is started,
    since one that does not block SIGCHLD would swallow it. Of children that end at one moment, only the first is sure
    to be recorded. Only Linux tells which child a signal is about.
    """
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        threading.Thread(target=_keep_recording, args=[folder], name="podtrain-children", daemon=True).start()


def recorded_returncode(folder: Path, pid: int) -> int | None:
    """Returns what `record_returncodes` wrote for a process, or None if it has written nothing yet."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return int((folder / f"returncode-{pid}").read_bytes())
    return None


def _keep_recording(folder: Path) -> None:
    signs = {os.CLD_EXITED: 1, os.CLD_KILLED: -1, os.CLD_DUMPED: -1}
    while True:
        child = signal.sigwaitinfo([signal.SIGCHLD])
        if sign := signs.get(child.si_code):
            (folder / f"returncode-{child.si_pid}").write_bytes(b"%d" % (sign * child.si_status))
