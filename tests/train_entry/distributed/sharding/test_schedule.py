"""Which blocks a rank asks for in a pass."""

import pytest

from train_entry.distributed.sharding.schedule import Forecast


def requests(forecast, order, is_backward):
    """Returns the blocks of each pass that a rank alone would ask for."""
    passes, ahead = [], []
    for block in order:
        forecast.record(block, is_backward)
        if block not in ahead:
            passes.append(ahead := sorted(forecast.expected(), reverse=is_backward))
        ahead = ahead[ahead.index(block) + 1 :]
    return passes


@pytest.mark.parametrize(
    ("order", "is_backward", "first", "later"),
    [
        ([0, 2, 1, 3], False, [[0, 1, 2, 3], [1, 2, 3]], [[0, 2], [1, 3]]),
        ([0, 1, 2, 3, 2, 3], False, [[0, 1, 2, 3], [2, 3]], [[0, 1, 2, 3], [2, 3]]),
        ([3, 2], True, [[3, 2, 1, 0]], [[3, 2]]),
    ],
    ids=["two lists of blocks", "a decoder that generates", "frozen first layers"],
)
def test_a_pass_gathers_all_blocks_ahead_at_first_and_later_those_that_it_used(order, is_backward, first, later):
    forecast = Forecast(4)
    assert requests(forecast, order, is_backward) == first
    assert requests(forecast, order, is_backward) == later
