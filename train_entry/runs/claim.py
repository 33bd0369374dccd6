"""Holds a run for one writer, by opening an attempt and keeping its status fresh."""

import contextlib
import threading
from collections.abc import Callable

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import PodtrainError, Superseded
from train_entry.runs.attempts import CLAIM_SECONDS, Attempt, Owner
from train_entry.runs.folder import RunFolder
from train_entry.runs.outcome import Outcome
from train_entry.runs.starting.restarts import drop_restart, finish_restart
from train_entry.runs.status import State, Status
from train_entry.storage.records import digest

REFRESH_SECONDS = 3
_MEASURE_SECONDS = 300


def experiment_digest(experiment: Experiment) -> str:
    """Returns a short hash of the whole experiment, which `Attempt.experiment` stores."""
    return digest(experiment.to_yaml().encode())[:16]


class Claim:
    """One writer's lease on a run, which a thread renews. Making one raises `Refused` if another writer has the run.

    `refresh_status` brings the status up to date before each write. `lost` is set once a newer attempt has taken over.
    """

    def __init__(
        self,
        experiment: Experiment,
        owner: Owner,
        nodes: int = 1,
        failures: int = 0,
        refresh_status: Callable[[Status], Status] = lambda status: status,
        attempt_id: str = "",
    ) -> None:
        """Opens an attempt with the next number, or with the `attempt_id` that a job's pods have agreed on."""
        self.folder = RunFolder(experiment.output)
        self.folder.attempts.check_free_for(owner)
        finish_restart(self.folder)
        earlier = self.folder.status() or Status(state="pending")
        if (restart := self.folder.attempts.pending_restart()) and not restart.owner.same_as(owner):
            earlier = restart.earlier
            drop_restart(self.folder, restart)
        status = earlier.replace(state="running", name=experiment.name, job=owner.job, reason=None, exit_code=None)
        last = self.folder.attempts.newest()
        if not (last and last.owner.same_as(owner)):  # the time between two writers is no loss of either
            status = status.replace(counted_until=None)
        self.attempt = self.folder.attempts.claim(
            Attempt(
                id=attempt_id,
                owner=owner,
                status=status,
                nodes=nodes,
                experiment=experiment_digest(experiment),
                checkpoint_step=self.folder.checkpoints.to_resume().newest_step(),
                failures=failures,
            )
        )
        self._refresh_status = refresh_status
        self.lost: Superseded | None = None
        self._ended, self._wake = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._write()
        self.folder.remove_partial_writes(CLAIM_SECONDS if nodes > 1 else 0)  # other pods may be writing
        threading.Thread(target=self._keep_fresh, name="podtrain-claim", daemon=True).start()
        threading.Thread(target=self._keep_measuring, name="podtrain-size", daemon=True).start()

    @property
    def status(self) -> Status:
        return self.attempt.status

    def update(self, state: State, reason: str | None = None) -> None:
        """Stores a new state at once."""
        self._write(state=state, reason=reason)

    def refresh_soon(self) -> None:
        """Has the thread store the status now, without waiting for it."""
        self._wake.set()

    def release(self, outcome: Outcome) -> None:
        """Stops refreshing, and stores the final status that follows from `outcome`."""
        if outcome.ending == "succeeded":  # after any other end there may be no time, or no store
            self._measure()
        self._ended.set()
        self._write(state=outcome.state, reason=outcome.reason, exit_code=outcome.exit_code, seconds_left=None, nodes=0)

    def abandon(self) -> None:
        """Stops refreshing without a final status, because this owner's next attempt follows."""
        with self._lock:
            self._ended.set()

    def _write(self, **changes: object) -> None:
        with self._lock:
            if changes or not self._ended.is_set():
                self.attempt = self.attempt.replace(status=self._refresh_status(self.attempt.status).replace(**changes))
                self.folder.write_status(self.attempt)

    def _keep_measuring(self) -> None:
        while not self._ended.wait(_MEASURE_SECONDS):
            self._measure()

    def _measure(self) -> None:
        """Puts the run's size in its status, so that `podtrain runs` need not list its files."""
        with contextlib.suppress(PodtrainError):
            size = self.folder.measure()
            with self._lock:
                self.attempt = self.attempt.replace(status=self.status.replace(stored_bytes=size))

    def _keep_fresh(self) -> None:
        while not self._ended.is_set():
            self._wake.wait(REFRESH_SECONDS)
            self._wake.clear()
            try:
                self._write()
            except Superseded as error:
                self.lost = error
                return
            except PodtrainError as error:
                log.warning("The status was not refreshed. %s", error)
