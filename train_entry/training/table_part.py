"""Trains only the rows of an embedding table that the data can reach.

Fine-tuning data often uses a tenth of a vocabulary. The other rows never have a gradient, so they need no place in
the reduction, the norm or the optimizer's state. The model's own table stays whole and current.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn


class TablePart:
    def __init__(self, whole: nn.Embedding, ids: np.ndarray) -> None:
        self.whole = whole
        self.rows = torch.from_numpy(np.unique(ids).astype(np.int64)).to(whole.weight.device)
        self.part = nn.Parameter(whole.weight.detach()[self.rows])
        # An id that was not declared gets a place behind the last, and so fails.
        self._places = self.rows.new_full((len(whole.weight),), len(self.rows))
        self._places[self.rows] = torch.arange(len(self.rows), device=self.rows.device)

    def read(self) -> None:
        torch.index_select(self.whole.weight.detach(), 0, self.rows, out=self.part.detach())

    def write(self, decay: float) -> None:
        """`decay` is the factor for the unused rows."""
        weight = self.whole.weight
        if decay != 1:
            weight.detach().mul_(decay)
        weight.detach().index_copy_(0, self.rows, self.part.detach())
        assert self.part.grad is not None
        # For callbacks that look at gradients. It shares the part's memory.
        with torch.sparse.check_sparse_tensor_invariants(False):  # torch 2.11 warns unless it is told in this way
            weight.grad = torch.sparse_coo_tensor(self.rows[None], self.part.grad, weight.shape, is_coalesced=True)

    def collect(self) -> None:
        """Adds the table's sparse gradient to the part's."""
        gradient, self.whole.weight.grad = self.whole.weight.grad, None
        if gradient is not None and self.part.grad is not None:
            self.part.grad.index_add_(0, self._places[gradient._indices()[0]], gradient._values())


@contextlib.contextmanager
def collecting_gradients(tables: Sequence[TablePart]) -> Iterator[None]:
    """Around a forward and backward pass."""
    were_sparse = [table.whole.sparse for table in tables]
    for table in tables:
        table.whole.sparse, table.whole.weight.grad = True, None
    try:
        yield
    finally:
        for table, was_sparse in zip(tables, were_sparse, strict=True):
            table.whole.sparse = was_sparse
    for table in tables:
        table.collect()
