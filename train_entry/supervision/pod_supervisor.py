"""The first process of a pod in a job of several. It starts one member after another, until the run is over."""

import contextlib
import json
import signal
import time
from collections.abc import Iterator

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import InputError, PodtrainError, Refused, StorageError, Superseded
from train_entry.membership.agreement import Agreement
from train_entry.membership.folder_access import FolderAccess
from train_entry.membership.keys import KeyRing
from train_entry.membership.messages import Rules
from train_entry.membership.service import AgreementService, open_socket
from train_entry.membership.tunnel import RendezvousTunnel
from train_entry.pod_contract import VERSION
from train_entry.runs.attempts import CLAIM_SECONDS, Owner, Start
from train_entry.runs.claim import Claim, experiment_digest
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.groups import JobKey, Member
from train_entry.runs.outcome import Outcome
from train_entry.runs.starting.admission import Admission, admit_as_requested, check_process_count, stored_micro_batches
from train_entry.runs.status import Status
from train_entry.storage import retry_policy
from train_entry.storage.records import digest
from train_entry.supervision import decisions, member_decisions
from train_entry.supervision.control import Control, WorkerConfig
from train_entry.supervision.leadership import Leadership
from train_entry.supervision.member_runner import MemberRunner
from train_entry.supervision.reporting.attempt_log import AttemptLog
from train_entry.supervision.reporting.exporter import Exporter, NodeCounts
from train_entry.supervision.reporting.stats import WorkerStats
from train_entry.supervision.signals import PARTING_RETRY_SECONDS, Signals, WaitInterrupted
from train_entry.supervision.torchrun import Topology, Torchrun

_NO_FENCE = (
    "cluster.min_nodes: the store of {} cannot create a file only if it does not exist. Without that, both sides of a "
    "split network could write the run. Use S3, GCS, Azure or a volume with hard links, or remove the key."
)


class PodSupervisor:
    """Keeps this node in its job. Only the end of the run, or a signal, ends the pod."""

    def __init__(self, experiment: Experiment, topology: Topology, owner: Owner, exporter: Exporter) -> None:
        self.signals = Signals()
        self._experiment = experiment
        self._cluster = experiment.cluster_config
        self._topology = topology
        self._owner = owner
        self._folder = RunFolder(experiment.output)
        self._node = decisions.Node(topology.node, True, self._cluster.grace_seconds)
        self._start = Start(born=time.time())
        self._runner: MemberRunner | None = None
        self._control: Control | None = None
        self._serial: int | None = None
        self._kept_out: str | None = None
        self._instance, self._is_exclusive = "", False
        self._exporter = exporter
        exporter.watch(self._exported_stats, self._status, self._node_counts)

    def run(self) -> Outcome:
        """Returns how this pod exits."""
        self.signals.install()
        try:
            with self.signals.interruptible():
                self._instance = self._read_instance()
                if self._has_succeeded():
                    return Outcome.success("the run had finished already")
            outcome = None
            while outcome is None:
                with Torchrun(self._topology, self._experiment) as torchrun:
                    outcome = self._run_member(torchrun)
        except WaitInterrupted:
            return self.signals.explain(decisions.eviction(self._node, self.signals.received))
        except PodtrainError as error:
            if isinstance(error, StorageError) and self._cluster.is_elastic and self._runner and not self._status():
                # Only this pod may be cut off from the store. If all are, the leader fails the job.
                return Outcome.eviction(signal.SIGTERM, str(error))
            outcome = decisions.outcome_of_own_error(self._node, self.signals.received, error)
            if outcome.ending == "fatal":
                self._record_failure(outcome, may_claim=not isinstance(error, Refused))
        self._exporter.has_failed = outcome.ending == "fatal" and self._runner is not None
        if (self._control or self._exporter.has_failed) and not outcome.needs_new_pod:
            # The first pod that exits may end the job. Two scrapes of any other span one of the leader's last numbers.
            for _ in range(1 if self._status() else 2):
                self._exporter.await_last_scrape(self.signals.is_hurried)
        return outcome

    def _has_succeeded(self) -> bool:
        """Returns whether this very job has finished the run, which takes no hashing of the inputs to know."""
        group = self._folder.groups.newest()
        is_ours = group and self._topology.job_uid and group.job.instance == self._instance
        attempt = self._folder.attempts.read(group.attempt) if group and is_ours else None
        return attempt is not None and attempt.status.state == "succeeded"

    def _read_instance(self) -> str:
        """Returns what tells this job from an earlier one of its name: its uid, and the launcher's last mark."""
        reset = self._folder.attempts.read_reset()
        marks = [str(self._owner.job), self._topology.job_uid, reset.after, reset.status and reset.status.updated]
        return digest(json.dumps(marks).encode())[:16]

    def _run_member(self, torchrun: Torchrun) -> Outcome | None:
        """Runs one member to its end. Returns how the pod exits, or None if another member is to follow."""
        with self.signals.interruptible():
            if self._read_instance() != self._instance:
                raise Superseded(f"{self._folder.root} was submitted again, so this pod stops.")
            admission = self._admit()
        if admission and admission.finished:
            self._folder.models.repair(self._folder.models.current())
            return Outcome.success("the run had finished already")
        keys = KeyRing(self._folder.groups.public_keys)
        with contextlib.closing(keys), self._member(admission, torchrun, keys) as runner:
            outcome, situation = runner.run()
            group, me = situation.group, runner.record.member
            is_outsider = group and group.has_trained and me != group.leader and me not in group.members
            is_own_fault = outcome.ending == "fatal" and outcome not in (situation.verdict, self.signals.cause)
            if is_own_fault and is_outsider and self._cluster.is_elastic:
                log.error("Node %d is kept out, while the others train on. %s", me.node, outcome.reason)
                self._kept_out = outcome.reason
                return None
            runner.log.keep(f"{outcome.ending}: {outcome.reason}" if outcome.reason else outcome.ending)
            return self._conclude(runner, outcome, is_recorded=outcome == situation.verdict)

    def _conclude(self, runner: MemberRunner, outcome: Outcome, is_recorded: bool) -> Outcome | None:
        if outcome.ending in ("crashed", "interrupted"):
            limits_passed = runner.record.limits_passed + outcome.is_at_limit
            self._folder.groups.update_node_record(
                runner.record.replace(reason=outcome.reason, limits_passed=limits_passed)
            )
            if outcome.needs_new_pod:
                return outcome
            log.warning("Node %d starts again: %s.", self._node.index, (outcome.reason or "").rstrip("."))
            return None
        if outcome.ending != "succeeded":
            retry_policy.seconds = min(retry_policy.seconds, PARTING_RETRY_SECONDS)
        if outcome.ending == "evicted" and not runner.record.passed_probation:
            self._folder.groups.update_node_record(runner.record.replace(passed_probation=True, failures=0))
        if outcome.ending == "fatal" and not is_recorded:
            self._record_failure(outcome)
        if claim := runner.leadership.claim:
            with contextlib.suppress(Superseded):
                claim.release(outcome)
                is_recorded = True
        # The first pod that succeeds may end the job, so none may until the run is recorded as finished.
        if outcome.ending == "succeeded" and not is_recorded:
            return None
        if outcome.ending != "evicted":
            runner.membership.announce_end()
        return outcome

    def _admit(self) -> Admission | None:
        """Checks that this node has the run's inputs. Returns None if it is to be kept out, while others train."""
        group = self._folder.groups.newest()
        is_under_way = group is not None and group.job.instance == self._instance
        try:
            check_process_count(self._experiment, self._topology.world_size, stored_micro_batches(self._experiment))
            admission = admit_as_requested(self._experiment, self._owner, keeps_revisions=is_under_way)
        except InputError as error:
            if not (group and is_under_way and group.has_trained and self._cluster.is_elastic):
                raise
            log.error("Node %d is kept out, while the others train on. %s", self._node.index, error)
            self._kept_out = str(error)
            return None
        self._is_exclusive = admission.finished or self._folder.groups.has_exclusive_create()
        if self._cluster.is_elastic and not self._is_exclusive:
            raise InputError(_NO_FENCE.format(self._folder.root))
        return admission

    @contextlib.contextmanager
    def _member(self, admission: Admission | None, torchrun: Torchrun, keys: KeyRing) -> Iterator[MemberRunner]:
        """Takes the node's record, and starts a member's heartbeats and workers."""
        topology, cluster, groups = self._topology, self._cluster, self._folder.groups
        previous = groups.node_record(topology.node)
        if previous and self._serial and previous.member.serial > self._serial:
            raise Superseded(decisions.REPLACED)
        self._serial = previous.member.serial + 1 if previous else 1
        endpoint = open_socket(topology.host)
        host, port = endpoint.getsockname()[:2]
        me = Member(topology.node, self._serial, host, port, keys.public_key)
        node = member_decisions.next_node_record(previous, self._instance, me)
        cause = member_decisions.cause_of_death(previous, self._instance)
        if not self._kept_out and (verdict := member_decisions.reason_to_keep_out(node, cluster)):
            self._kept_out = f"{verdict} The last: {cause}"
            log.error("Node %d is kept out. %s", me.node, self._kept_out)
        groups.add_public_key(me.public_key)
        groups.write_node_record(node)

        record = admission.record if admission else RunRecord()
        settings = [VERSION, experiment_digest(self._experiment), record.identity, topology.nodes, topology.procs]
        job = JobKey(self._instance, digest(json.dumps(settings, sort_keys=True).encode())[:16])
        fewest, is_one_copy = min(cluster.fewest_nodes, topology.nodes), self._experiment.train.shard == "all"
        rules = Rules(topology.nodes, fewest, cluster.max_failures, starts_from_checkpoint=is_one_copy)
        access = FolderAccess(RunFolder(self._folder.root), job, me.node, self._is_exclusive, bool(topology.job_uid))
        with contextlib.ExitStack() as resources:
            attempt_log = resources.enter_context(AttemptLog(self._folder.logs, None, me.node, me.serial).kept())
            membership = AgreementService(Agreement(me, job, rules), endpoint, access, keys)
            resources.callback(membership.close)
            tunnel = resources.enter_context(contextlib.closing(RendezvousTunnel(keys, host)))
            leadership = Leadership(self._experiment, self._owner, me, record, self._worker_stats)
            resources.callback(leadership.abandon)
            self._control = None
            if admission and not self._kept_out:
                config = WorkerConfig.of(self._experiment, "", record, admission.stamps, topology, in_pod=True)
                self._control = torchrun.start(config)
                self.signals.on_signal = self._control.request_stop
                resources.callback(torchrun.end, attempt_log.relay)
            else:
                torchrun.close()
            reason = self._kept_out or cause
            self._runner = MemberRunner(
                self._experiment,
                job,
                node,
                self._start,
                membership,
                tunnel,
                leadership,
                self.signals,
                attempt_log,
                torchrun if self._control else None,
                reason,
            )
            yield self._runner

    def _record_failure(self, outcome: Outcome, may_claim: bool = True) -> None:
        """Records a fatal outcome where `status` and the other pods read it, unless the output is not this job's."""
        attempts = self._folder.attempts
        retry_policy.seconds = min(retry_policy.seconds, PARTING_RETRY_SECONDS)
        try:
            last = attempts.newest()
            # Another pod may just have failed the run for the same reason.
            is_recent = last and last.status.state == "failed" and time.time() - last.status.updated < CLAIM_SECONDS
            if last and last.owner.same_as(self._owner) and (last.is_live or (is_recent and self._runner)):
                attempts.record_outcome(last.id, self._node.index, outcome)
            elif may_claim:
                claim = Claim(self._experiment, self._owner, self._topology.nodes)
                attempts.record_outcome(claim.attempt.id, self._node.index, outcome)
                claim.release(outcome)
        except PodtrainError as error:
            log.warning("The status was not stored. %s", error)

    def _worker_stats(self) -> list[WorkerStats]:
        return self._control.stats() if self._control else []

    def _exported_stats(self) -> list[WorkerStats]:
        """Returns the workers' numbers while their ranks are theirs, and so in no other pod's metrics."""
        return self._worker_stats() if self._runner and self._runner.has_ranks else []

    def _node_counts(self) -> NodeCounts | None:
        ready = self._runner.leadership.ready_nodes if self._runner else None
        return None if ready is None else NodeCounts(ready, self._cluster.fewest_nodes)

    def _status(self) -> Status | None:
        return self._runner.status if self._runner else None
