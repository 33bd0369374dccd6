"""Runs one member of a job: a torchrun whose workers go from group to group, for as long as they live."""

import contextlib
import math
import time
from dataclasses import dataclass, replace

from train_entry.config.experiment import Experiment
from train_entry.errors import PodtrainError, Superseded
from train_entry.membership.messages import MemberState
from train_entry.membership.service import AgreementService, AgreementState
from train_entry.membership.tunnel import RendezvousTunnel
from train_entry.runs.attempts import CLAIM_SECONDS, Start
from train_entry.runs.claim import Claim
from train_entry.runs.folder import RunFolder
from train_entry.runs.groups import JobKey, NodeRecord
from train_entry.runs.outcome import Outcome
from train_entry.runs.status import Status
from train_entry.supervision import decisions, member_decisions
from train_entry.supervision.control import Assignment
from train_entry.supervision.leadership import Leadership
from train_entry.supervision.reporting.attempt_log import AttemptLog
from train_entry.supervision.signals import Signals
from train_entry.supervision.torchrun import Torchrun

_POLL_SECONDS = 0.05
_EVERY_GROUP = 2**62


@dataclass
class MemberRunner:
    """Passes the workers' state to the agreement, and its groups to the workers."""

    experiment: Experiment
    job: JobKey
    record: NodeRecord
    start: Start
    membership: AgreementService
    tunnel: RendezvousTunnel
    leadership: Leadership
    signals: Signals
    log: AttemptLog
    torchrun: Torchrun | None
    """None for a member that is kept out."""
    reason: str | None
    """Why the member is kept out, or else why its predecessor died."""

    def __post_init__(self) -> None:
        self._folder = RunFolder(self.experiment.output)
        self._cluster = self.experiment.cluster_config
        self._me = self.record.member
        self._signalled_at = self._foreign_since = math.inf
        self._state = MemberState()
        self.has_ranks = False
        """Whether this member is in the newest group, or leads it."""
        self._last_claim: Claim | None = None

    @property
    def status(self) -> Status | None:
        """The run's status, if this member leads or has ended the run."""
        return self._last_claim.status if self._last_claim else None

    @property
    def _grace_seconds(self) -> float:
        return self.signals.grace_seconds(self._cluster.grace_seconds)

    def run(self) -> tuple[Outcome, AgreementState]:
        """Returns why this member ends, once its workers have, and what held at that moment."""
        while True:
            situation = self.membership.snapshot()
            self._report(situation)
            states = member_decisions.states_by_node(self._me, self._state, self.job, situation.heard)
            outcome = situation.verdict or self.leadership.follow(situation.group, states)
            self._last_claim = self.leadership.claim
            self.has_ranks = situation.group is not None and self._me in (
                situation.group.leader,
                *situation.group.members,
            )
            if outcome := outcome or self._own_end(situation):
                self._stop_workers(outcome)
                return outcome, situation
            self._assign(situation)
            self._keep_records(situation)
            time.sleep(_POLL_SECONDS)

    def _report(self, situation: AgreementState) -> None:
        now, is_leaving = time.monotonic(), bool(self.signals.received)
        self._signalled_at = min(self._signalled_at, now) if is_leaving else math.inf
        self._foreign_since = min(self._foreign_since, now) if situation.is_foreign else math.inf
        if self.torchrun is None:
            self._state = MemberState("kept out", is_leaving=is_leaving, reason=self.reason)
        # For this long, the other settings may be those of a deleted job whose name this one has taken.
        elif now - self._foreign_since > self._cluster.grace_seconds + CLAIM_SECONDS:
            self._state = MemberState("kept out", is_leaving=is_leaving, reason=decisions.OTHER_SETTINGS)
        else:
            workers, count = self.torchrun.control.stats(), self.torchrun.control.workers
            self.tunnel.store_port = workers[0].store_port if workers else 0
            self._state = member_decisions.member_state(workers, count, is_leaving, self.reason, self.tunnel.gate_port)
        self.membership.report(self._state)

    def _own_end(self, situation: AgreementState) -> Outcome | None:
        if situation.is_replaced:
            raise Superseded(decisions.REPLACED)
        if torchrun := self.torchrun:
            self.log.relay(torchrun.new_output())
            outcomes = torchrun.control.outcomes().values()
            if success := next((each for each in outcomes if each.ending == "succeeded"), None):
                return success
            if failure := torchrun.failure():
                return failure
            if not self.signals.received and (torchrun.is_over() or torchrun.control.stop_requested()):
                # A worker that got a signal of its own, as from a torchrun that lost its sibling, asks all to stop.
                reason = torchrun.outcome().reason if torchrun.is_over() else "a process got SIGTERM or SIGINT"
                return Outcome(ending="crashed", reason=f"node {self._me.node}: {reason}")
        # Half of the grace period is left for a checkpoint, in case the others never answer. With one copy in all, a
        # checkpoint needs the others anyway.
        is_one_copy, grace = self.experiment.train.shard == "all", self._grace_seconds
        patience = max(grace / 2, grace - decisions.RESERVED_SECONDS) if is_one_copy else grace / 2
        is_late = time.monotonic() - self._signalled_at > patience
        if self.signals.received and (situation.may_exit or is_late or self._state.phase != "warm"):
            return self.signals.explain(
                decisions.eviction(decisions.Node(self._me.node, True, 0), self.signals.received)
            )
        return None

    def _assign(self, situation: AgreementState) -> None:
        if self.torchrun is None:
            return
        control, group = self.torchrun.control, situation.group
        self.tunnel.leader_gate = (group.leader, group.store_port) if group else None
        assignment = member_decisions.assignment_for(
            self._me,
            control.workers,
            group,
            situation.last_group_broken,
            situation.last_group_paused,
            self.tunnel.entrance_port,
        )
        if group and group.leader == self._me and not self.leadership.claim:  # its workers may not write
            assignment = assignment.replace(place=None)
        control.assign(assignment)

    def _keep_records(self, situation: AgreementState) -> None:
        if situation.group and not self.log.attempt_id:
            self._folder.attempts.record_start(situation.group.attempt, self._me.node, self.start, self._me.serial)
            self.log.attempt_id = situation.group.attempt
        workers = self.torchrun.control.stats() if self.torchrun else []
        if not self.record.passed_probation and (
            self.signals.is_hurried() or member_decisions.passed_probation(workers, self._cluster)
        ):
            self.record = self.record.replace(passed_probation=True, failures=0)
            self._folder.groups.update_node_record(self.record)

    def _stop_workers(self, outcome: Outcome) -> None:
        """Lets the workers store what they hold, if this member leads. The caller kills them."""
        # Until the end of the run is recorded, the others must not go on without this member.
        if outcome.ending not in ("fatal", "succeeded"):
            self.membership.report(replace(self._state, phase="gone", reason=outcome.reason))
        if (torchrun := self.torchrun) is None:
            return
        torchrun.control.assign(Assignment(last_group_aborted=_EVERY_GROUP, must_exit=True))
        torchrun.control.request_stop()
        torchrun.kill_frozen()
        claim, now = self.leadership.claim, time.monotonic()
        deadline = min(now, self._signalled_at) + self._grace_seconds - decisions.RESERVED_SECONDS
        while claim and torchrun.has_work_to_save() and not torchrun.first_worker_has_ended():
            group = None
            with contextlib.suppress(PodtrainError):
                group = self.membership.snapshot().group
            if time.monotonic() > deadline or not group or group.attempt != claim.attempt.id:
                return
            self.log.relay(torchrun.new_output())
            time.sleep(_POLL_SECONDS)
