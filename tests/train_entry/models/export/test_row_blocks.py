"""Rows of a deferred tensor are those of the whole one, and take only the stored rows that they need."""

import pytest
import torch
from safetensors.torch import save_file

from train_entry.distributed.deferred import values_of
from train_entry.models.export import row_blocks
from train_entry.models.export.row_blocks import blocks_of, by_rows, reading_by_rows, rows_of
from train_entry.models.export.stored import stored_tensors

CHAINS = {
    "cast": lambda a, b: a.double(),
    "joined": lambda a, b: torch.cat([a, b[1:], a]),
    "side by side": lambda a, b: torch.cat([a, b], -1),
    "experts": lambda a, b: torch.cat([torch.stack([a, b, a]), torch.stack([b, b, a])], 1),
    "one expert": lambda a, b: torch.stack([a, b]).chunk(2, 1)[1].contiguous().chunk(2)[1].squeeze(0),
    "transposed": lambda a, b: a.T.contiguous(),
    "permuted": lambda a, b: a.view(2, 3, 4).transpose(0, 1).reshape(6, 4),
    "strided": lambda a, b: torch.stack([a, b], 1)[1::2, :, 1:3],
    "changed": lambda a, b: a.clone().mul_(b),
    "bytes": lambda a, b: a.view(torch.int16),
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_any_rows_of_a_chain_of_views_and_copies_are_those_of_the_whole(tmp_path, monkeypatch, chain):
    monkeypatch.setattr(row_blocks, "VALUES_IN_A_BLOCK", 9)
    whole = {"a": torch.arange(24.0).view(6, 4), "b": -torch.arange(24.0).view(6, 4)}
    save_file(whole, tmp_path / "model.safetensors")
    stored = stored_tensors(tmp_path)
    expected, deferred = chain(whole["a"], whole["b"]), chain(stored["a"][...], stored["b"][...])
    assert torch.equal(values_of(deferred), expected) and torch.equal(torch.cat(list(blocks_of(deferred))), expected)
    for start in range(len(expected)):
        for stop in range(start + 1, len(expected) + 1):
            assert torch.equal(rows_of(deferred, slice(start, stop)), expected[start:stop])


def test_looking_rows_up_and_comparing_tables_never_makes_one_whole(monkeypatch):
    monkeypatch.setattr(row_blocks, "VALUES_IN_A_BLOCK", 8)
    values, asked = torch.arange(40.0).view(10, 4), []

    def make_rows(rows):
        asked.append(rows.stop - rows.start)
        return values[rows]

    table, other = by_rows(values.shape, values.dtype, make_rows).double(), values.double()
    with reading_by_rows():
        assert torch.equal(table[[7, 1]], other[[7, 1]]) and torch.equal(table, other)
        other[-1, -1] = 0
        assert not torch.equal(table, other)
    assert max(asked) == 2
