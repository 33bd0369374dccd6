"""Stores an optimizer's state by the names of its weights, and by the ids of the embedding rows that train.

Torch stores that state by position, which a new version of a model's code or of its tokenizer may shift.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.distributed.sharding.weights import local_piece, sharded_weight
from train_entry.errors import InputError
from train_entry.optim.trainable_rows import TrainableRows


def store_by_name(
    optimizer: torch.optim.Optimizer, model: nn.Module, tables: Sequence[TrainableRows], keeps_settings: bool
) -> None:
    """Registers hooks that add the weights' names and trained rows to the state dict, and follow them on loading.

    With `keeps_settings`, values such as the weight decay stay those of the experiment, which a fork may change.
    """
    weights = dict(model.named_parameters())
    name_of = {id(local_piece(weight)): name for name, weight in weights.items()}
    name_of |= {id(table.weight): name_of[id(table.embedding.weight)] for table in tables}
    in_order = [weight for group in optimizer.param_groups for weight in group["params"]]
    names = [name_of.get(id(weight), str(position)) for position, weight in enumerate(in_order)]
    rows = {name_of[id(table.weight)]: table.rows for table in tables}

    def on_store(_: object, state: dict[str, Any]) -> dict[str, Any]:
        return state | {"names": names, "rows": rows}

    def on_load(_: object, stored: dict[str, Any]) -> dict[str, Any]:
        old_names, old_rows = stored.pop("names"), stored.pop("rows")
        groups = optimizer.state_dict()["param_groups"]
        if set(old_names) != set(names) or len(groups) != len(stored["param_groups"]):
            raise InputError(
                "The checkpoint trains other weights than this model. Restore the code, or use --overwrite."
            )
        positions = {name: position for position, name in enumerate(names)}
        states = {}
        for key, state in stored["state"].items():
            if isinstance(key, int):  # an optimizer may keep state of its own under other keys
                name = old_names[key]
                if name in rows or name in old_rows:
                    table_rows = len(weights[name])
                    state = {
                        k: _own_piece(_remap_rows(value, old_rows.get(name), rows.get(name), table_rows), weights[name])
                        for k, value in state.items()
                    }
                key = positions[name]
            states[key] = state
        if not keeps_settings:
            groups = [old | {"params": new["params"]} for old, new in zip(stored["param_groups"], groups, strict=True)]
        return stored | {"state": states, "param_groups": groups}

    optimizer.register_state_dict_post_hook(on_store)
    optimizer.register_load_state_dict_pre_hook(on_load)


def _own_piece(value: Any, table: Tensor) -> Any:
    """Returns this rank's piece of a table's whole state, if the table is sharded."""
    weight = sharded_weight(table)
    if not (weight and isinstance(value, Tensor) and value.ndim == 2):
        return value
    return value.flatten()[weight.range.start : weight.range.start + len(weight.piece)].clone()


def _remap_rows(value: Any, old_rows: Tensor | None, new_rows: Tensor | None, table_rows: int) -> Any:
    """Turns the state of a table's `old_rows`, (rows, embedding_dim), into that of its `new_rows`.

    None stands for all the rows of the table. The state of a row that was not trained before is zero.
    """
    if not isinstance(value, Tensor) or value.ndim != 2:
        return value
    whole = value
    if old_rows is not None:
        whole = value.new_zeros(table_rows, value.shape[1]).index_copy_(0, old_rows.to(value.device), value)
    return whole if new_rows is None else whole[new_rows.to(value.device)]
