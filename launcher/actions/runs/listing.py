"""`runs` lists the runs below a folder. A run costs one request, since its `status.json` has all that is shown."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from train_entry.console import log
from train_entry.errors import InputError
from train_entry.runs.attempts import CLAIM_SECONDS
from train_entry.runs.folder import RunFolder
from train_entry.runs.status import Best, Status
from train_entry.storage import Location
from train_entry.storage.records import NewerFormat

DEEPEST = 5
"""How many levels below the root a run may lie. A sweep's trial in a user's folder is at four."""
MOST_FOLDERS = 100_000
_THREADS = 16


@dataclass(frozen=True)
class StoredRun:
    """One run's row in `runs`. The fields are the keys of `runs --json`."""

    run: str
    name: str
    owner: str | None
    state: str
    step: int
    best: Best | None
    updated: float
    bytes: int


def find_runs(root: Location, within_runs: bool = False) -> list[tuple[RunFolder, Status | None]]:
    """Returns the runs at or below `root`, in the order of their paths. A status is None if it cannot be read.

    `within_runs` also finds those that lie in another run's folder, for one more request each.
    """
    if root.kind() != "directory":
        raise InputError(f"{root} is not a folder. Name a run, or the folder that holds the runs.")
    found, level, seen = [], [root], 0
    with ThreadPoolExecutor(_THREADS) as pool:
        for _ in range(DEEPEST + 1):
            if (seen := seen + len(level)) > MOST_FOLDERS:
                raise InputError(f"{root} has more than {MOST_FOLDERS:,} folders. Name one of them.")
            results, level = list(pool.map(_examine, level)), []
            for result in results:
                if isinstance(result, list):
                    level += result
                else:
                    found.append(result)
                    level += result[0].foreign_folders() if within_runs else []
    return sorted(found, key=lambda pair: pair[0].root.url)


def list_runs(root: Location) -> list[StoredRun]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(lambda pair: _row(*pair), find_runs(root)))


def _examine(folder: Location) -> tuple[RunFolder, Status | None] | list[Location]:
    """Returns the folder's run, or else the folders within it."""
    run = RunFolder(folder)
    try:
        if status := Status.read(folder / "status.json"):
            return run, status
        children = folder.folders()
        if "attempts" in (child.name for child in children) and run.attempts.last_number():
            return run, run.status()
    except NewerFormat as error:
        log.warning("%s", error)
        return run, None
    return children


def _row(run: RunFolder, status: Status | None) -> StoredRun:
    if status is None:
        return StoredRun(run.root.url, run.root.name, None, "unknown", 0, None, 0, run.measure())
    is_dead = status.state == "running" and time.time() - status.updated > CLAIM_SECONDS
    size = run.measure() if status.stored_bytes is None else status.stored_bytes
    state = "stopped" if is_dead else status.state
    return StoredRun(run.root.url, status.name, status.owner, state, status.step, status.best, status.updated, size)
