"""Accounts for a run's time since its first step: how much went into work that was kept, and where the rest went."""

import time
from dataclasses import dataclass

from train_entry.runs.status import Status

CAUSES = ("absent_nodes", "waiting", "recovery", "redone", "other")
"""Where time is lost.

- absent_nodes: the share of the nodes that was away while the others worked.
- waiting: fewer than `cluster.min_nodes` were ready.
- recovery: from the last work of one group of processes to the first of the next.
- redone: steps that were lost, at the mean cost of a step.
- other: between the steps of one group, such as waiting for a checkpoint.
"""


@dataclass(frozen=True)
class Work:
    """What the leading process has done since it started. Times are by its machine's clock."""

    seconds: float
    """The time that it has spent in steps and validations."""
    until: float
    """When the last of them ended."""
    group: int
    first_step: int
    """The step at which its group began."""


class GoodputMeter:
    """Keeps the figures in a status up to date, for one attempt."""

    def __init__(self, asked_nodes: int, counted_seconds: float = 0.0) -> None:
        """`counted_seconds` is the process's work before this attempt, which an earlier leader has counted."""
        self._asked_nodes = asked_nodes
        self._counted_seconds = counted_seconds
        self._group: int | None = None
        self._share = 1.0
        self._earlier_step: int | None = None

    def update(self, status: Status, work: Work | None, nodes: int, is_waiting: bool) -> Status:
        """Returns the status with the time up to now, or up to the last work."""
        if self._earlier_step is None:
            self._earlier_step = status.step
        useful, until = status.useful_seconds, status.counted_until
        lost = dict.fromkeys(CAUSES, 0.0) | status.lost_seconds
        self._share = nodes / self._asked_nodes or self._share
        if work and work.seconds > self._counted_seconds:
            busy, self._counted_seconds = work.seconds - self._counted_seconds, work.seconds
            between = max(0.0, work.until - until - busy) if until else 0.0
            if self._group is None and self._earlier_step:
                # The attempt begins after the last leader's last refresh, or before it if steps were lost.
                gained = min(between, useful * (work.first_step / self._earlier_step - 1))
                useful, between = useful + gained, between - max(0.0, gained)
                lost["redone"] -= min(0.0, gained)
            useful += busy * self._share
            lost["absent_nodes"] += busy * (1 - self._share)
            lost["other" if work.group == self._group else "recovery"] += between
            until, self._group = work.until, work.group
        if is_waiting and until and (now := time.time()) > until:
            lost["waiting"] += now - until
            until = now
        if not (total := useful + sum(lost.values())):
            return status.replace(nodes=nodes)
        return status.replace(
            nodes=nodes, goodput=useful / total, useful_seconds=useful, lost_seconds=lost, counted_until=until
        )
