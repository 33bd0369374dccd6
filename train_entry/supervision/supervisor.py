"""Runs attempts until the run is over, and decides the exit code.

torchrun exits 1 whatever happened, kills its workers 30 s after SIGTERM, and reuses a stale store when it restarts.
So each attempt gets a fresh torchrun, and the workers are told to stop by a flag.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from types import FrameType

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import InputError, PodtrainError, Refused, StorageError, Superseded
from train_entry.runs.admission import Admission, admit, check_process_count
from train_entry.runs.attempts import Outcome, Owner
from train_entry.runs.claim import Claim
from train_entry.runs.records import Status
from train_entry.scratch import scratch_folder
from train_entry.storage import patience
from train_entry.supervision.control import Control, Orders
from train_entry.supervision.display import progress_bar
from train_entry.supervision.exporter import Exporter
from train_entry.supervision.peers import Lookout, Peers
from train_entry.supervision.torchrun import Topology, Torchrun
from train_entry.supervision.transcript import Transcript
from train_entry.supervision.vitals import Vitals

_PARTING_PATIENCE_SECONDS = 20


class _Signalled(BaseException):
    """Cuts short a wait, when there are no workers to stop."""


class Supervisor:
    def __init__(self, experiment: Experiment, topology: Topology, owner: Owner, metrics_port: int | None) -> None:
        self.experiment = experiment
        self.topology = topology
        self.owner = owner
        self.peers = Peers(experiment, owner, topology)
        self.exporter = Exporter(experiment.name, metrics_port, self._vitals) if metrics_port else None
        self.signals: list[int] = []
        self._admission: Admission | None = None
        self._input_stamps: dict[str, list[str]] = {}
        self._claim: Claim | None = None
        self._control: Control | None = None
        self._unrecorded: str | None = None
        self._waiting = False

    def run(self, admission: Admission | None = None) -> Outcome:
        self._admission = admission
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup ignores SIGHUP
                signal.signal(number, self._on_signal)
        try:
            outcome = self._attempt()
            while outcome is None:
                outcome = self._attempt()
        except _Signalled:
            outcome = self._eviction()
        except Superseded as error:
            # In a pod, a final exit code would fail the job that the newer attempt belongs to.
            return Outcome(
                ending="evicted" if self.owner.job else "fatal",
                reason=str(error),
                exit_code=143 if self.owner.job else 1,
            )
        except PodtrainError as error:
            outcome = Outcome(ending="fatal", reason=str(error), exit_code=error.exit_code)
            if self.signals and isinstance(error, StorageError):  # the signal cut the retries short
                outcome = self._eviction()
        return self._conclude(outcome)

    def _attempt(self) -> Outcome | None:
        """Returns how this pod ends, or None to go on."""
        opened = self._lead() if self.topology.node == 0 else self._follow()
        if isinstance(opened, Outcome):
            return opened
        with self._interruptible():
            everyone_came = self.peers.await_all(opened, self._report_waiting)
        if self._claim:
            self._claim.update("running")
        outcome = self._train(opened) if everyone_came else Outcome(ending="interrupted", reason="a pod left")
        # Other nodes stay until node 0 has stored everything: a pod that has succeeded never comes back.
        if outcome.ending in ("fatal", "evicted") or (outcome.ending == "succeeded" and self.topology.node == 0):
            return outcome
        self._record(outcome)
        if self._claim:
            self._claim.update("pending", f"restarting: {outcome.reason}")
        return None

    def _lead(self) -> str | Outcome:
        with self._interruptible():
            reckoning = self.peers.reckon(self._report_waiting)
        if self._claim and (fatal := self.peers.fatal_in(self._claim.attempt.id)):
            return fatal
        limit = self.experiment.placement.max_failures
        problem: PodtrainError | None = None
        if reckoning.failures >= limit:
            problem = PodtrainError(f"Gave up after {limit} attempts in a row failed. The last: {reckoning.reason}")
            if self._claim:
                raise problem
        elif reckoning.reason:
            log.info("Starting again (%s). Failures in a row: %d of %d.", reckoning.reason, reckoning.failures, limit)
        try:
            check_process_count(self.experiment, self.topology.world_size)
            # Only the first attempt may trust the launcher's check: a file can change between attempts.
            with self._interruptible():
                admission, self._admission = self._admission or admit(self.experiment, self.owner), None
        except Refused:
            raise
        except InputError as error:
            problem = error

        # No signal cuts the rest short: an attempt that is left half open would count as a crash.
        if self._claim:
            self._claim.abandon()
            self.peers.attempts.check_current(self._claim.attempt.id)  # this pod may have been frozen, and replaced
        self._claim = Claim(self.experiment, self.owner, self.topology.nodes, reckoning.failures)
        self._claim.refine = self._status
        attempt_id = self._unrecorded = self._claim.attempt.id
        if problem:
            raise problem
        if not self.signals:
            patience.ride_out_outages()
        if self.exporter:
            self.exporter.restarts = self._claim.attempt.status.attempts - 1
        if admission.finished:
            self.peers.folder.models.repair(self.peers.folder.models.current())
            return Outcome(ending="succeeded", reason="the run had finished already", exit_code=0)
        self._input_stamps = admission.stamps
        self.peers.folder.write_record(admission.record, self.experiment.to_yaml())
        self.peers.join(attempt_id)
        return attempt_id

    def _follow(self) -> str | Outcome:
        with self._interruptible():
            attempt = self.peers.next_attempt(self._report_waiting)
        if isinstance(attempt, Outcome):
            return attempt
        self._unrecorded = attempt.id
        self.peers.join(attempt.id)
        return attempt.id

    def _train(self, attempt_id: str) -> Outcome:
        record = self.peers.folder.record()
        orders = Orders(
            experiment=self.experiment.to_dict(),
            attempt_id=attempt_id,
            revisions=record.revisions if record else {},
            supervisor_pid=os.getpid(),
            show_steps=not sys.stderr.isatty(),
            input_stamps=self._input_stamps,
            needs_gpu=self.owner.job is not None and self.experiment.placement.asks_for_gpus,
        )
        transcript = Transcript(self.peers.folder.logs, attempt_id, self.topology.node)
        lookout = Lookout(self.peers, attempt_id, transcript.store)
        with scratch_folder() as folder:
            self._control = Control(folder, orders, self.topology.procs)
            torchrun = Torchrun(self.topology, self._control, self.experiment.placement.stall_seconds)
            log.addHandler(transcript)
            lookout.start()
            try:
                cause = self._watch(torchrun, lookout, transcript)
            finally:
                torchrun.kill()
                transcript.relay(torchrun.new_output())
                torchrun.close()
                log.removeHandler(transcript)
            outcome = self._weigh(torchrun, cause)
        transcript.keep(f"{outcome.ending}: {outcome.reason}" if outcome.reason else outcome.ending)
        with contextlib.suppress(PodtrainError):  # the outcome says more than a failure to store the log
            lookout.finish()
            transcript.store()
        # Node 0 may open the next attempt once this node has announced its end. That is no takeover.
        if lookout.superseded and not self.signals:
            raise lookout.superseded
        return outcome

    def _watch(self, torchrun: Torchrun, lookout: Lookout, transcript: Transcript) -> Outcome | None:
        """Until the workers are done or out of time. Returns why they were told to stop, if they were."""
        cause, deadline = None, float("inf")
        with progress_bar() as show:
            while not torchrun.is_over() and time.monotonic() < deadline:
                transcript.relay(torchrun.new_output())
                show(next(iter(self._vitals()), None))
                if (lookout.superseded and not self.signals) or self._is_urged():
                    break
                trouble = torchrun.trouble()
                if trouble:
                    torchrun.kill_frozen()
                    deadline = min(deadline, time.monotonic() + self._grace())
                if cause is None:
                    left = Outcome(ending="interrupted", reason="another pod stopped") if lookout.peer_ending else None
                    cause = self._eviction() if self.signals else trouble or left
                    if cause:
                        torchrun.control.request_stop()
                        if self.signals:
                            log.info("Stopping at the next step, with a checkpoint.")
                            lookout.announcement = cause
                        if self.owner.job:
                            deadline = time.monotonic() + self._grace()
                # A pod that vanished leaves its peers' collectives hanging, and only node 0 has anything to store.
                stranded = self.topology.node and lookout.peer_ending == "crashed"
                if cause and (stranded or not torchrun.has_work_to_save()):
                    break
                time.sleep(0.1)
        return cause

    def _weigh(self, torchrun: Torchrun, cause: Outcome | None) -> Outcome:
        outcome = torchrun.outcome()
        if outcome.ending == "fatal" or (outcome.ending == "succeeded" and not (self.signals and self.topology.node)):
            return outcome
        # Workers that were killed on purpose said nothing, and did not crash.
        return self._eviction() if self.signals else cause or outcome

    def _record(self, outcome: Outcome) -> None:
        if self._unrecorded:
            attempt_id, self._unrecorded = self._unrecorded, None
            self.peers.attempts.record_outcome(attempt_id, self.topology.node, outcome)

    def _conclude(self, outcome: Outcome) -> Outcome:
        if outcome.ending != "succeeded":
            patience.seconds = min(patience.seconds, _PARTING_PATIENCE_SECONDS)
        try:
            if self._claim and not self._unrecorded and outcome.ending == "fatal":
                self._unrecorded = self._claim.attempt.id  # the other nodes read their exit code here
            self._record(outcome)
            if self._claim:
                self._claim.release(outcome)
        except Superseded:
            pass
        except PodtrainError as error:
            log.warning("The status was not stored. %s", error)
        if self.exporter and self.owner.job and self._control:
            self.exporter.await_last_scrape(hurried=lambda: bool(self.signals))
        return outcome

    def _eviction(self) -> Outcome:
        number = signal.SIGINT if self.signals[0] == signal.SIGINT and not self.owner.job else signal.SIGTERM
        reason = f"node {self.topology.node} was evicted or deleted" if self.owner.job else f"stopped by {number.name}"
        return Outcome(ending="evicted", reason=reason, exit_code=128 + number)

    def _is_urged(self) -> bool:
        return self.signals.count(signal.SIGINT) > 1

    def _grace(self) -> float:
        return self.experiment.placement.grace_seconds - 5

    def _vitals(self) -> list[Vitals]:
        return self._control.vitals() if self._control else []

    def _status(self, status: Status) -> Status:
        return next((worker.in_status(status) for worker in self._vitals()), status)

    def _report_waiting(self, cause: str) -> None:
        log.info("%s.", cause[0].upper() + cause[1:])
        if self._claim:
            self._claim.update("pending", cause)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.signals.append(number)
        # An outage must not hold up the exit. The workers, which have the checkpoint to store, keep their patience.
        patience.seconds = 0 if self._is_urged() else min(patience.seconds, _PARTING_PATIENCE_SECONDS)
        # Here and not only in `_watch`, which may be blocked in writing to a terminal or pipe that nobody reads.
        if self._control:
            self._control.request_stop()
        if self._waiting:
            self._waiting = False
            raise _Signalled

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        self._waiting = True
        try:
            if self.signals:
                raise _Signalled
            yield
        finally:
            self._waiting = False
