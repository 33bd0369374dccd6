"""The plan of a mixture, held to counts that are taken from its batches."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from train_entry.config.loop import Train
from train_entry.data.loads import PlanLoads
from train_entry.data.mixing.plan import MixedPlan

WINDOW = 1000
WEIGHTS = st.integers(1, 9) | st.floats(0.001, 1000)
SOURCES = st.lists(st.tuples(st.integers(1, 400), WEIGHTS), min_size=1, max_size=12)
BATCHING = st.builds(Train, batch_size=st.integers(4, 70), shuffle=st.booleans()) | st.builds(
    Train, max_tokens=st.integers(100, 2000), shuffle=st.booleans()
)


def plan_of(sources, train, seed=0):
    """Each source's rows are of other lengths, with a few far longer than the rest."""
    sizes = {f"s{number}": size for number, (size, _) in enumerate(sources)}
    total = sum(Fraction(weight) for _, weight in sources)
    shares = {name: Fraction(weight) / total for name, (_, weight) in zip(sizes, sources, strict=True)}
    generator = np.random.default_rng(1)
    each = [generator.exponential(3 + 9 * (number % 3), size) for number, size in enumerate(sizes.values())]
    return MixedPlan(train, seed, sizes, shares, np.concatenate(each).astype(np.int32).clip(1, 100))


def drawn(plan, count, first_step=0):
    batches = map(plan.batch, itertools.count(first_step))
    return np.fromiter(itertools.chain.from_iterable(batches), np.int64, count)


def window_counts(sources, rows):
    """Returns each source's examples in every window, (sources, windows)."""
    source_of_row = np.repeat(np.arange(len(sources)), [size for size, _ in sources])
    totals = np.pad((source_of_row[rows] == np.arange(len(sources))[:, None]).cumsum(1), [(0, 0), (1, 0)])
    return totals[:, WINDOW:] - totals[:, :-WINDOW]


@settings(max_examples=30)
@given(SOURCES.filter(lambda sources: sum(size for size, _ in sources) > 50), BATCHING, st.sampled_from([0, 10**11]))
def test_every_window_has_each_sources_share(sources, train, first_step):
    weights = np.array([weight for _, weight in sources])
    counts = window_counts(sources, drawn(plan_of(sources, train), 2500, first_step))
    errors = np.abs(counts - WINDOW * (weights / weights.sum())[:, None])
    assert errors.max() < (1.001 if len(sources) == 2 else 3.4)


@pytest.mark.parametrize("weights", [(3, 1), (5, 3, 2), (990, 9, 1)])
def test_weights_whose_sum_divides_the_window_are_met_exactly(weights):
    sources = list(zip((70, 13, 200), weights, strict=False))
    counts = window_counts(sources, drawn(plan_of(sources, Train(max_tokens=300)), 2500))
    assert [set(each.tolist()) for each in counts] == [{WINDOW * weight // sum(weights)} for weight in weights]


@settings(max_examples=30)
@given(SOURCES, BATCHING)
def test_no_row_repeats_before_its_source_is_used_up(sources, train):
    plan = plan_of(sources, train)
    rows, start = drawn(plan, 4 * plan.count), 0
    for size, _ in sources:
        own = rows[(start <= rows) & (rows < start + size)] - start
        passes = [own[first : first + size].tolist() for first in range(0, len(own), size)]
        assert all(len(set(each)) == len(each) for each in passes)
        if size > 30 and len(own) >= 2 * size:
            assert (passes[0] != passes[1]) == train.shuffle
        start += size


@settings(max_examples=30)
@given(SOURCES, BATCHING, st.integers(1, 4))
def test_every_epoch_has_as_many_examples_in_batches_within_the_limit(sources, train, slices):
    plan = plan_of(sources, train)
    heaviest = PlanLoads(plan).heaviest(slices)
    for epoch in (0, 1, 10**7):
        steps = range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch)
        batches = list(map(plan.batch, steps))
        assert sum(map(len, batches)) == plan.count
        assert all(0 < len(batch) <= (train.batch_size or plan.count) for batch in batches)
        assert max(plan.lengths[batch].sum() for batch in batches) <= (train.max_tokens or np.inf)
    parts = (part for step in range(plan.steps_per_epoch) for part in plan.micro_batches(step, slices, range(slices)))
    assert max(plan.lengths[part].sum() for part in parts) <= heaviest.tokens


@settings(max_examples=15)
@given(st.lists(st.integers(1, 90), min_size=1, max_size=6), BATCHING)
def test_with_shares_that_follow_the_sizes_every_row_comes_once_an_epoch(sizes, train):
    plan = plan_of([(size, size) for size in sizes], train)
    assert sorted(drawn(plan, plan.count, 5 * plan.steps_per_epoch)) == list(range(plan.count))


def test_steps_by_tokens_are_mostly_full():
    plan = plan_of([(3000, 3), (20_000, 1)], Train(max_tokens=800))
    assert min(plan.lengths[plan.batch(step)].sum() for step in range(plan.steps_per_epoch)) > 0.8 * 800


@pytest.mark.parametrize("train", [Train(batch_size=10), Train(max_tokens=200)])
def test_a_step_depends_on_the_seed_and_not_on_what_came_before(train):
    def batches(seed, steps):
        plan = plan_of([(40, 3), (90, 1)], train, seed)
        return {step: plan.batch(step).tolist() for step in steps}

    assert batches(0, range(60)) == batches(0, reversed(range(60))) != batches(1, range(60))


@pytest.mark.parametrize(
    ("train", "expected"), [(Train(batch_size=6), [23, 1, 29, 8, 32, 7]), (Train(max_tokens=30), [5, 29, 4])]
)
def test_the_plan_never_changes(train, expected):
    """Stored runs resume by seeking in it."""
    sizes, shares = {"a": 9, "b": 20, "c": 4}, {"a": Fraction(1, 2), "b": Fraction(1, 6), "c": Fraction(1, 3)}
    assert MixedPlan(train, 17, sizes, shares, np.arange(33) % 7 + 1).batch(20).tolist() == expected
