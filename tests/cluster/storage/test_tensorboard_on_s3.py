"""TensorBoard's own reader, on the real S3 server."""

import uuid

import pytest

from tests.train_entry.tracking.test_tracking import test_tensorboard_shows_one_curve_for_each_term_through_a_crash  # noqa: F401

pytestmark = pytest.mark.cluster


@pytest.fixture
def output(bench):
    return str(bench.store / uuid.uuid4().hex)
