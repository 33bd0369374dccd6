"""Runs attempts until the run is over, and gives the outcome that this process exits with.

torchrun exits 1 whatever happened, kills its workers 30 s after SIGTERM, and reuses a stale store when it restarts.
So each attempt gets a fresh torchrun, and the workers are told to stop by a flag.
"""

import os
import sys

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import PodtrainError, Superseded
from train_entry.runs.admission import Admission
from train_entry.runs.attempts import Owner
from train_entry.runs.folder import RunRecord
from train_entry.runs.outcome import Outcome
from train_entry.runs.status import Status
from train_entry.storage import retry_policy
from train_entry.storage.scratch import scratch_folder
from train_entry.supervision import decisions
from train_entry.supervision.attempt_runner import AttemptRunner
from train_entry.supervision.control import Control, WorkerConfig
from train_entry.supervision.exporter import Exporter
from train_entry.supervision.members import Follower, Leader, Member
from train_entry.supervision.signals import PARTING_RETRY_SECONDS, Signals, WaitInterrupted
from train_entry.supervision.stats import WorkerStats
from train_entry.supervision.torchrun import Topology, Torchrun


class Supervisor:
    """The first process of a pod, and the process behind `podtrain run`."""

    def __init__(self, experiment: Experiment, topology: Topology, owner: Owner, metrics_port: int | None) -> None:
        self.signals = Signals()
        self._experiment = experiment
        self._topology = topology
        self._owner = owner
        self._node = decisions.Node(topology.node, owner.job is not None, experiment.cluster_config.grace_seconds)
        self._control: Control | None = None
        self._exporter = Exporter(experiment.name, metrics_port, self._worker_stats) if metrics_port else None

    def run(self, admission: Admission | None = None) -> Outcome:
        """Returns how this node exits. `admission` is the launcher's check of the output, if it has made one."""
        self.signals.install()
        settings = self._experiment, self._topology, self._owner, self.signals
        member = Leader(*settings, admission, self._refresh_status) if self._node.index == 0 else Follower(*settings)
        try:
            outcome = self._run_attempts(member)
        except WaitInterrupted:
            outcome = decisions.eviction(self._node, self.signals.received)
        except PodtrainError as error:
            outcome = decisions.outcome_of_own_error(self._node, self.signals.received, error)
            if isinstance(error, Superseded):  # the run is another writer's, so nothing may be recorded
                return outcome
        self._leave(member, outcome)
        return outcome

    def _run_attempts(self, member: Member) -> Outcome:
        while True:
            try:
                attempt_id = member.next_attempt()
            finally:
                if self._exporter:
                    self._exporter.restarts = member.restarts
            if isinstance(attempt_id, Outcome):
                return attempt_id
            if member.wait_for_all_nodes(attempt_id):
                outcome = self._run_workers(member, attempt_id)
            else:
                outcome = Outcome(ending="interrupted", reason="a pod left")
            if decisions.should_exit(self._node, outcome):
                return outcome
            member.end_attempt(outcome)

    def _run_workers(self, member: Member, attempt_id: str) -> Outcome:
        record, cluster = member.folder.record() or RunRecord(), self._experiment.cluster_config
        threads = self._experiment.train.thread_count
        config = WorkerConfig(
            experiment=self._experiment.to_dict(),
            attempt_id=attempt_id,
            revisions=record.revisions,
            first_version=record.first_version,
            supervisor_pid=os.getpid(),
            show_steps=not sys.stderr.isatty(),
            input_stamps=member.input_stamps,
            needs_gpu=self._node.in_pod and cluster.asks_for_gpus,
        )
        with scratch_folder() as folder:
            self._control = Control(folder, config, self._topology.procs)
            # The runner asks too, but it may be blocked in writing to a terminal or pipe that nobody reads.
            self.signals.on_signal = self._control.request_stop
            torchrun = Torchrun(self._topology, self._control, cluster.stall_seconds, threads)
            return AttemptRunner(self._node, member.folder, attempt_id, torchrun, self.signals).run()

    def _leave(self, member: Member, outcome: Outcome) -> None:
        if outcome.ending != "succeeded":
            retry_policy.seconds = min(retry_policy.seconds, PARTING_RETRY_SECONDS)
        try:
            member.leave(outcome)
        except Superseded:
            pass
        except PodtrainError as error:
            log.warning("The status was not stored. %s", error)
        if self._exporter and self._node.in_pod and self._control:
            self._exporter.await_last_scrape(hurried=lambda: bool(self.signals.received))

    def _worker_stats(self) -> list[WorkerStats]:
        return self._control.stats() if self._control else []

    def _refresh_status(self, status: Status) -> Status:
        return next((worker.applied_to(status) for worker in self._worker_stats()), status)
