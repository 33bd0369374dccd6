import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from train_entry.distributed.gradients.norm import exact_norm, sum_of_squares
from train_entry.distributed.ranks import Ranks


@given(st.integers(0, 999), st.integers(-30, 30), st.lists(st.integers(0, 5000), max_size=4))
def test_the_exact_norm_has_the_same_bits_wherever_the_values_are_cut(seed, exponent, cuts):
    values = torch.randn(5000, generator=torch.Generator().manual_seed(seed)) ** 3 * 10.0**exponent
    norm = exact_norm([values], Ranks())
    assert exact_norm(values.tensor_split(sorted(cuts))[::-1], Ranks()) == norm
    assert norm == pytest.approx(float(values.double().norm()), rel=1e-6, abs=0)


@pytest.mark.parametrize("value", [0.0, math.inf, math.nan])
def test_a_gradient_that_is_zero_or_not_finite_shows_in_the_norm(value):
    pieces = [torch.zeros(3), torch.tensor([0.0, -value]), torch.zeros(0)]
    assert exact_norm(pieces, Ranks()) == pytest.approx(value, nan_ok=True)
    assert sum_of_squares(pieces) == pytest.approx(value, nan_ok=True)
