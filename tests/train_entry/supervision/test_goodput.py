from unittest import mock

import pytest

from train_entry.runs.status import Status
from train_entry.supervision.reporting.stats import GoodputMeter, WorkerStats


def work(seconds, until, group, first_step):
    return WorkerStats(work_seconds=seconds, work_until=until, group=group, first_step=first_step)


def test_every_second_since_the_first_step_goes_to_kept_work_or_to_its_cause():
    """Four nodes, and steps of one second."""
    meter, status = GoodputMeter(4), Status(state="running")
    status = meter.update(status, work(seconds=10, until=1010, group=1, first_step=0), 4, False).replace(step=10)
    assert (status.goodput, status.nodes) == (1, 4)
    status = meter.update(status, work(20, 1022, 1, 0), 4, False).replace(step=20)  # with a stall of 2 s
    status = meter.update(status, work(28, 1035, 2, 20), 3, False).replace(step=28)  # 5 s to regroup
    with mock.patch("time.time", return_value=1065):
        status = meter.update(status, work(28, 1035, 2, 20), 0, True)

    # A new leader loses half of the steps, and takes 7 s to start.
    status = GoodputMeter(4).update(status, work(3, 1075, 9, 14), 4, False)
    assert status.lost_seconds == {"other": 2, "recovery": 12, "absent_nodes": 2, "waiting": 30, "redone": 13}
    assert status.goodput == pytest.approx((26 - 13 + 3) / 75)


def test_steps_after_the_last_leaders_last_refresh_are_kept_work():
    status = Status(state="running", step=10, useful_seconds=10, counted_until=1010)
    status = GoodputMeter(2, counted_seconds=12).update(status, work(13, 1016, 2, 12), 2, False)
    assert (status.useful_seconds, status.lost_seconds["recovery"]) == pytest.approx((13, 3))
