import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from train_entry import InputError
from train_entry.config.loop import Train
from train_entry.data.loads import Load, PlanLoads
from train_entry.data.plan import BatchPlan, evaluation_batches, split_by_tokens

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=60).map(np.array)
BATCHING = st.builds(Train, batch_size=st.integers(1, 20)) | st.builds(Train, max_tokens=st.integers(40, 200))


@given(LENGTHS, BATCHING, st.integers(1, 9), st.integers(0, 3))
def test_every_example_comes_once_an_epoch_within_the_ceiling(lengths, train, slices, epoch):
    plan = BatchPlan(train, 0, len(lengths), lengths)
    seen = []
    for step in range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch):
        parts = plan.micro_batches(step, slices, range(slices))
        batch = np.concatenate(parts)
        assert 0 < len(batch) <= (train.batch_size or len(lengths))
        assert len(batch) * lengths[batch].max() <= (train.max_tokens or np.inf)
        loads = [lengths[part].sum() for part in parts]
        assert max(loads) - min(loads) <= lengths[batch].max()
        seen += batch.tolist()
    assert sorted(seen) == list(range(len(lengths)))


@pytest.mark.parametrize("train", [Train(batch_size=10), Train(max_tokens=200)])
def test_a_step_depends_on_seed_and_epoch_and_not_on_what_came_before(train):
    lengths = np.arange(200) % 37 + 1

    def batches(seed, steps):
        plan = BatchPlan(train, seed, 200, lengths)
        return {step: plan.batch(step).tolist() for step in steps}, plan.steps_per_epoch

    forwards, per_epoch = batches(0, range(60))
    assert forwards == batches(0, reversed(range(60)))[0] != batches(1, range(60))[0]
    assert [forwards[step] for step in range(5)] != [forwards[per_epoch + step] for step in range(5)]


def test_version_1_of_the_plan_never_changes():
    """Stored runs resume by seeking in it."""
    plan = BatchPlan(Train(batch_size=5), 17, 12, np.arange(12) % 5 + 1)
    assert [part.tolist() for part in plan.micro_batches(4, 2, range(2))] == [[8, 6, 0], [7, 1]]


def test_without_shuffling_the_file_order_stays():
    assert BatchPlan(Train(batch_size=4, shuffle=False), 0, 6, None).batch(3).tolist() == [4, 5]


def test_an_example_over_max_tokens_is_refused_not_dropped():
    with pytest.raises(InputError, match="the longest example has 9 tokens"):
        BatchPlan(Train(max_tokens=8), 0, 2, np.array([3, 9]))


@given(LENGTHS, st.sampled_from([(7, None), (None, 30), (3, 30)]))
def test_evaluation_takes_every_example_once_within_both_limits(lengths, limits):
    batches, (examples, tokens) = evaluation_batches(len(lengths), lengths, *limits), limits
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) <= (examples or np.inf)
        assert len(batch) == 1 or len(batch) * lengths[batch].max() <= (tokens or np.inf)


@given(LENGTHS, st.integers(1, 60))
def test_a_split_by_tokens_keeps_the_order_and_makes_few_even_parts(lengths, most):
    batch = np.arange(len(lengths))[::-1]
    parts = split_by_tokens(batch, lengths, most)
    assert np.array_equal(np.concatenate(parts), batch)
    fewest = math.ceil(lengths.sum() / most)
    assert len(parts) <= fewest
    assert all(len(part) and lengths[part[1:]].sum() <= lengths.sum() / fewest <= most for part in parts)


@given(LENGTHS, BATCHING, st.integers(1, 9))
def test_no_micro_batch_outweighs_the_heaviest_load(lengths, train, count):
    plan = BatchPlan(train, 0, len(lengths), lengths)
    heaviest, bound = PlanLoads(plan).heaviest(count), PlanLoads(plan).bound(count)
    for step in range(3 * plan.steps_per_epoch):
        for indices in plan.micro_batches(step, count, range(count)):
            load = Load(lengths[indices])
            assert load.tokens <= heaviest.tokens <= bound.tokens and load.pairs <= heaviest.pairs <= bound.pairs


def test_a_rare_long_example_does_not_make_every_example_count_as_long():
    lengths = np.where(np.arange(10_000) == 17, 4000, 100)
    assert PlanLoads(BatchPlan(Train(batch_size=32), 0, len(lengths), lengths)).heaviest(2).tokens == 4000 + 15 * 100
