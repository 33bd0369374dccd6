"""Dropout's masks, which are copied in runs from a pool, behave as independent draws do."""

import pytest
import torch

from train_entry.models.kernels.dropout import dropout, dropout_mask


def mask(seed, shape=(2001, 499), p=0.1, dtype=torch.float32):
    torch.manual_seed(seed)
    return dropout_mask(shape, p, dtype).float()


def test_a_mask_follows_torchs_seed():
    torch.manual_seed(0)
    assert dropout(torch.ones(2001, 499), torch.nn.Dropout(0.1)).equal(mask(0)) and not mask(0).equal(mask(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("p", [0.05, 0.1, 0.5])
def test_a_mask_drops_its_share_and_keeps_the_mean_although_16_bits_round_the_factor(p, dtype):
    factors = mask(0, (2000, 4000), p, dtype)
    assert float((factors == 0).float().mean()) == pytest.approx(p, abs=0.003)
    assert float(factors.mean()) == pytest.approx(1, abs=4 * (p / (1 - p) / factors.numel()) ** 0.5)


def test_every_column_is_dropped_as_often_and_no_two_go_together():
    """The rows have the length of a whole number of runs, so that each column has one place in its run."""
    rows = 20_000
    is_dropped = (mask(0, (rows, 128)) == 0).float()
    assert (is_dropped.mean(0) - 0.1).abs().max() < 4.5 * (0.1 * 0.9 / rows) ** 0.5
    assert (is_dropped.T.corrcoef() - torch.eye(128)).abs().max() < 6 * rows**-0.5
