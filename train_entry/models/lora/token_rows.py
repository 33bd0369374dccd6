"""The rows of single tokens that train under LoRA, in the embeddings and in the head, and how an adapter stores them.

peft and transformers take a head to be tied wherever the config says so. Flan-T5's config does, although its head has
weights of its own. peft would then give that head the embeddings' rows, and adding tokens would replace it by the
embeddings. So the adapter of such a model holds the whole head, which peft loads whatever the config says.
The same goes for an encoder and a decoder whose embeddings are apart.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from train_entry.distributed.deferred import values_of

PEFT_PREFIX = "base_model.model."
_ROWS = "token_adapter.trainable_tokens_delta"
_TABLES = "podtrain_token_tables"
"""The entry in the metadata of an adapter with whole tables that names each table's trained tokens."""


@dataclass(frozen=True)
class TokenRows:
    """Some tokens' ids, and their rows, (ids, hidden_size), in each table by its name."""

    ids: list[int]
    by_table: dict[str, Tensor]


def falsely_tied_head(model: Any) -> str | None:
    """Returns the name of the head if the config ties it to the embeddings, and yet it has weights of its own."""
    head = model.get_output_embeddings()
    if head is None or head.weight is model.get_input_embeddings().weight:
        return None
    name = _name_of(model, head)
    is_declared = f"{name}.weight" in (type(model)._tied_weights_keys or ())
    return name if is_declared and getattr(model.config, "tie_word_embeddings", False) else None


def declare_untied(model: Any, head: str) -> None:
    """Takes the head out of the model's list of tied weights, by which peft decides what shares the tokens' rows."""
    ties = model._tied_weights_keys
    model._tied_weights_keys = {target: source for target, source in ties.items() if target != f"{head}.weight"}


def table_names(model: Any) -> list[str]:
    """Names the embeddings, and then the projection to the vocabulary if the model has one."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return [_name_of(model, table) for table in tables if table is not None]


def row_ids(config: Any) -> dict[str, list[int]]:
    """Returns the tokens whose rows train in each table, by peft's config. Only LoRA's has such a key."""
    return getattr(config, "trainable_token_indices", None) or {}


def rows_in(model: Any, config: Any) -> TokenRows:
    """Returns the parameters that peft trains in place of the rows which its `config` names."""
    tables = row_ids(config)
    by_table = {name: model.get_submodule(f"{name}.{_ROWS}")["default"] for name in tables}
    return TokenRows(next(iter(tables.values()), []), by_table)


def merge_rows_without_waiting(model: Any) -> None:
    """Replaces peft's method that puts the rows into a table, whose copy of their ids makes the host wait for a GPU."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer):
            layer.get_merged_weights = functools.partial(_table_with_rows, layer)


def _table_with_rows(layer: Any, active_adapters: list[str]) -> Tensor:
    table: Tensor = layer.base_layer.weight
    for name in active_adapters:
        ids = torch.tensor(layer.token_indices[name]).to(table.device, non_blocking=True)
        table = table.index_copy(0, ids, layer.trainable_tokens_delta[name].to(table))
    return table


def without_rows(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns an adapter's other weights."""
    return {name: weight for name, weight in weights.items() if not name.endswith(_ROWS)}


def take_stored_rows(config: Any, weights: dict[str, Tensor], metadata: Mapping[str, str]) -> TokenRows:
    """Removes the rows and any whole tables from a stored adapter's `weights`, and has its `config` name the rows."""
    if _TABLES in metadata:
        tables, whole = json.loads(metadata[_TABLES]), set(config.modules_to_save)
        config.trainable_token_indices, config.modules_to_save = tables, sorted(whole - tables.keys()) or None
        of_lookups = [weights.pop(key) for key in list(weights) if key.endswith(_ROWS)]
        for name, ids in tables.items():
            rows = weights.pop(f"{PEFT_PREFIX}{name}.weight")[ids] if name in whole else of_lookups[0]
            weights.pop(f"{PEFT_PREFIX}{name}.bias", None)
            weights[rows_key(name)] = rows
    tables = row_ids(config)
    by_table = {name: weights.pop(rows_key(name)) for name in tables if rows_key(name) in weights}
    return TokenRows(next(iter(tables.values()), []), by_table)


def store_tables_whole(
    model: Any, rows: TokenRows, config: dict[str, Any], weights: dict[str, Tensor]
) -> dict[str, str]:
    """Changes an adapter's config and weights so that peft leaves its tables apart. Returns their metadata.

    peft ties the head to the module of `get_input_embeddings` if that has rows. T5 and BART look their tokens up in
    further modules, which get the rows instead. Any other model's embeddings are stored whole.
    """
    from peft.utils import TrainableTokensWrapper

    embeddings = _name_of(model, model.get_input_embeddings())
    wrapped = (name for name, module in model.named_modules() if isinstance(module, TrainableTokensWrapper))
    lookups = [name for name in wrapped if name not in rows.by_table]
    whole = [name for name in rows.by_table if not (lookups and name == embeddings)]

    for name in rows.by_table:
        weights.pop(rows_key(name), None)
    weights |= {rows_key(name): rows.by_table[embeddings] for name in lookups}
    for name in whole:
        for part, frozen in model.get_submodule(name).original_module.named_parameters():
            weights[f"{PEFT_PREFIX}{name}.{part}"] = values_of(frozen).detach().to("cpu", torch.float32, copy=True)
        weights[f"{PEFT_PREFIX}{name}.weight"][rows.ids] = values_of(rows.by_table[name]).detach().cpu()
    config["modules_to_save"] = [*(config["modules_to_save"] or ()), *whole]
    # Given the full names of several tied modules, peft would leave them to follow the embeddings.
    config["trainable_token_indices"] = {name.rpartition(".")[2]: rows.ids for name in lookups} or None
    return {_TABLES: json.dumps(dict.fromkeys(rows.by_table, rows.ids))}


def rows_key(table: str) -> str:
    """Returns the name of a table's trained rows in an adapter's file."""
    return f"{PEFT_PREFIX}{table}.{_ROWS}"


def _name_of(model: Any, module: Any) -> str:
    return next(str(name) for name, each in model.named_modules() if each is module)
