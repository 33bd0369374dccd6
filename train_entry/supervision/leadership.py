"""What a supervisor does while its member leads: it holds the claim, keeps the status, and may end the run."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import Refused, Superseded
from train_entry.membership.messages import MemberState
from train_entry.runs.attempts import Owner
from train_entry.runs.claim import Claim
from train_entry.runs.folder import RunRecord
from train_entry.runs.groups import Group, Member
from train_entry.runs.outcome import Outcome
from train_entry.runs.status import Status
from train_entry.supervision.decisions import explain_absences, ready_nodes, reason_to_give_up
from train_entry.supervision.reporting.stats import StatusUpdater, WorkerStats

_TAKEOVER_SECONDS = 10


@dataclass
class Leadership:
    """Follows the groups, and holds the claim of each attempt that this member leads."""

    experiment: Experiment
    owner: Owner
    me: Member
    record: RunRecord
    stats: Callable[[], list[WorkerStats]]
    claim: Claim | None = None
    ready_nodes: int | None = None
    """How many nodes train or load, while this member leads."""
    _attempt_id: str | None = None
    _short_since: float | None = None
    _lost: tuple[float, Superseded] | None = None
    _reported_group: int = 0

    def follow(self, group: Group | None, states: Mapping[int, MemberState]) -> Outcome | None:
        """Opens or drops the claim as `group` requires. Returns the run's outcome if this member is to end it.

        Raises `Superseded` if a writer outside this job has taken the run.
        """
        if group is None or group.leader != self.me:
            self.abandon()
            return None
        now, cluster = time.monotonic(), self.experiment.cluster_config
        self._trains, self._absences = group.trains, explain_absences(group, states, cluster)
        if group.attempt != self._attempt_id:
            self._open(group)
        self._updater.nodes, self._updater.is_waiting = len(group.members) * group.trains, not group.trains
        self._check_claim(now)
        if self.claim and group.number != self._reported_group:
            self._reported_group = group.number
            self._report(group)
            self.claim.refresh_soon()

        self.ready_nodes = ready_nodes(states)
        is_short = not group.trains and self.ready_nodes < cluster.fewest_nodes
        self._short_since = (self._short_since or now) if is_short else None
        is_storing = bool(group.members) and states[self.me.node].last_group_left < group.number
        if group.trains or is_storing or not self.claim:
            return None
        return reason_to_give_up(group, states, cluster, now - (self._short_since or now))

    def abandon(self) -> None:
        if self.claim:
            self.claim.abandon()
        self.claim = self._attempt_id = self._short_since = self._lost = self.ready_nodes = None

    def _open(self, group: Group) -> None:
        self.abandon()
        self._attempt_id, nodes = group.attempt, self.experiment.cluster_config.nodes
        self._updater = updater = StatusUpdater(nodes, self.stats)

        def refresh(status: Status) -> Status:
            return updater(status).replace(state="running" if self._trains else "pending", reason=self._absences)

        try:
            self.claim = Claim(self.experiment, self.owner, nodes, 0, refresh, group.attempt)
            self.claim.folder.write_record(self.record, self.experiment.to_yaml())
        except (Refused, Superseded) as error:
            self._lost = time.monotonic(), Superseded(str(error))

    def _check_claim(self, now: float) -> None:
        """Raises once the claim has been lost for a while. Usually the next group took it, and is heard of sooner."""
        if self.claim and self.claim.lost and not self._lost:
            self._lost = now, self.claim.lost
        if self._lost and now - self._lost[0] > _TAKEOVER_SECONDS:
            raise self._lost[1]

    def _report(self, group: Group) -> None:
        cluster = self.experiment.cluster_config
        if group.reason and group.has_trained:
            limit = cluster.max_failures
            log.info("Regrouping (%s). Failures in a row: %d of %d.", group.reason, group.failures, limit)
        text = self._absences or f"all {cluster.nodes} nodes train"
        log.info("Node %d leads, and %s.", self.me.node, text if group.trains else f"is {text}")
