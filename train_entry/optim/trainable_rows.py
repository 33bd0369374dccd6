"""Trains only the rows of an embedding table that the data can reach.

Fine-tuning data often uses a tenth of a vocabulary. The other rows never have a gradient, so they need no place in
the reduction, the norm or the optimizer's state. The model's own table stays whole and current.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn


class TrainableRows:
    """A copy of the used rows of an embedding table, which the optimizer trains in place of the table.

    `rows` has their ids, (used,), and `weight` their values, (used, embedding_dim).
    """

    def __init__(self, embedding: nn.Embedding, ids: np.ndarray) -> None:
        self.embedding = embedding
        self.rows = torch.from_numpy(np.unique(ids).astype(np.int64)).to(embedding.weight.device)
        self.weight = nn.Parameter(embedding.weight.detach()[self.rows])
        # An id that was not declared maps to a row beyond the last, and so fails.
        self._row_of_id = self.rows.new_full((len(embedding.weight),), len(self.rows))
        self._row_of_id[self.rows] = torch.arange(len(self.rows), device=self.rows.device)

    def copy_from_table(self) -> None:
        """Refreshes the rows from the table, which a checkpoint or a callback may have changed."""
        torch.index_select(self.embedding.weight.detach(), 0, self.rows, out=self.weight.detach())

    def copy_to_table(self, decay: float) -> None:
        """Writes the updated rows into the table, and multiplies all its other rows by `decay`."""
        table = self.embedding.weight
        if decay != 1:
            table.detach().mul_(decay)
        table.detach().index_copy_(0, self.rows, self.weight.detach())
        assert self.weight.grad is not None
        # For callbacks that look at gradients. It shares the memory of the rows' gradient.
        with torch.sparse.check_sparse_tensor_invariants(False):  # torch 2.11 warns unless it is told in this way
            table.grad = torch.sparse_coo_tensor(self.rows[None], self.weight.grad, table.shape, is_coalesced=True)

    def collect_gradient(self) -> None:
        """Moves the table's gradient into the dense gradient of the rows."""
        gradient, self.embedding.weight.grad = self.embedding.weight.grad, None
        if gradient is None or self.weight.grad is None:
            return
        if gradient.is_sparse:
            gradient = gradient.coalesce()  # so that a micro-batch adds to each row once, in a fixed order
            self.weight.grad.index_add_(0, self._row_of_id[gradient.indices()[0]], gradient.values())
        else:
            of_rows = gradient.index_select(0, self.rows)
            torch._assert_async(of_rows.count_nonzero() == gradient.count_nonzero(), "used_rows() left out an id")
            self.weight.grad.add_(of_rows)


@contextlib.contextmanager
def collecting_gradients(tables: Sequence[TrainableRows]) -> Iterator[None]:
    """Wraps one forward and backward pass, after which it adds the tables' gradients to the rows'.

    They are sparse only on CPU. On a GPU the size of a sparse tensor is something that the host must wait for.
    """
    were_sparse = [table.embedding.sparse for table in tables]
    for table in tables:
        table.embedding.sparse, table.embedding.weight.grad = table.weight.is_cpu, None
    try:
        yield
    finally:
        for table, was_sparse in zip(tables, were_sparse, strict=True):
            table.embedding.sparse = was_sparse
    for table in tables:
        table.collect_gradient()
