"""Runs a single node's attempts until the run is over, and gives the outcome that this process exits with.

torchrun exits 1 whatever happened, kills its workers 30 s after SIGTERM, and reuses a stale store when it restarts.
So each attempt gets a fresh torchrun, and the workers are told to stop by a flag.
"""

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import PodtrainError, Superseded
from train_entry.runs.attempts import Owner
from train_entry.runs.folder import RunRecord
from train_entry.runs.outcome import Outcome
from train_entry.runs.starting.admission import Admission
from train_entry.runs.status import Status
from train_entry.storage import retry_policy
from train_entry.supervision import decisions
from train_entry.supervision.attempt_runner import AttemptRunner
from train_entry.supervision.control import Control, WorkerConfig
from train_entry.supervision.reporting.exporter import Exporter
from train_entry.supervision.reporting.stats import WorkerStats
from train_entry.supervision.signals import PARTING_RETRY_SECONDS, Signals, WaitInterrupted
from train_entry.supervision.single_node import SingleNode
from train_entry.supervision.topology import Topology
from train_entry.supervision.torchrun import Torchrun


class Supervisor:
    """The process behind `podtrain run`, and the first process of a job's only pod."""

    def __init__(self, experiment: Experiment, topology: Topology, owner: Owner, exporter: Exporter | None) -> None:
        self.signals = Signals()
        self._experiment = experiment
        self._topology = topology
        self._owner = owner
        self._node = decisions.Node(0, owner.job is not None, experiment.cluster_config.grace_seconds)
        self._control: Control | None = None
        self._attempts: SingleNode | None = None
        self._has_run_workers = False
        self._exporter = exporter
        if exporter:
            exporter.watch(self._worker_stats, self._status)

    def run(self, admission: Admission | None = None, torchrun: Torchrun | None = None) -> Outcome:
        """Returns how this node exits. The launcher gives its check of the output, and the first attempt's torchrun."""
        self.signals.install()
        self._attempts = attempts = SingleNode(
            self._experiment, self._topology.procs, self._owner, self.signals, admission, self._worker_stats
        )
        try:
            outcome = self._run_attempts(attempts, torchrun)
        except WaitInterrupted:
            outcome = decisions.eviction(self._node, self.signals.received)
        except PodtrainError as error:
            outcome = decisions.outcome_of_own_error(self._node, self.signals.received, error)
            if isinstance(error, Superseded):  # the run is another writer's, so nothing may be recorded
                return outcome
        outcome = self.signals.explain(outcome)
        self._leave(attempts, outcome)
        return outcome

    def _run_attempts(self, attempts: SingleNode, first_torchrun: Torchrun | None) -> Outcome:
        while True:
            with first_torchrun or Torchrun(self._topology, self._experiment) as torchrun:
                attempt_id, first_torchrun = attempts.next_attempt(), None
                if isinstance(attempt_id, Outcome):
                    return attempt_id
                with self.signals.interruptible():
                    record = attempts.folder.record_of_latest_start() or RunRecord()
                outcome = self._run_workers(attempts, attempt_id, record, torchrun)
            if decisions.should_exit(outcome):
                return outcome
            attempts.end_attempt(outcome)
            self._control = None  # its numbers are not the next attempt's

    def _run_workers(self, attempts: SingleNode, attempt_id: str, record: RunRecord, torchrun: Torchrun) -> Outcome:
        experiment, topology, self._has_run_workers = self._experiment, self._topology, True
        config = WorkerConfig.of(experiment, attempt_id, record, attempts.input_stamps, topology, self._node.in_pod)
        self._control = control = torchrun.start(config)
        # The runner asks too, but it may be blocked in writing to a terminal or pipe that nobody reads.
        self.signals.on_signal = control.request_stop
        outcome = AttemptRunner(self._node, attempts.folder, attempt_id, torchrun, self.signals).run()
        control.stats()  # the last numbers, before their files go
        return outcome

    def _leave(self, attempts: SingleNode, outcome: Outcome) -> None:
        if outcome.ending != "succeeded":
            retry_policy.seconds = min(retry_policy.seconds, PARTING_RETRY_SECONDS)
        try:
            attempts.leave(outcome)
        except Superseded:
            pass
        except PodtrainError as error:
            log.warning("The status was not stored. %s", error)
        if self._exporter and self._node.in_pod:
            self._exporter.has_failed = outcome.ending == "fatal" and attempts.claim is not None
            if (self._has_run_workers or self._exporter.has_failed) and not outcome.needs_new_pod:
                self._exporter.await_last_scrape(self.signals.is_hurried)

    def _worker_stats(self) -> list[WorkerStats]:
        return self._control.stats() if self._control else []

    def _status(self) -> Status | None:
        return self._attempts.claim.status if self._attempts and self._attempts.claim else None
