"""The rows of single tokens that train under LoRA, in the embeddings and in the head, and how an adapter stores them.

peft and transformers take a head to be tied wherever the config says so. Flan-T5's config does, although its head has
weights of its own. peft would then give that head the embeddings' rows, and adding tokens would replace it by the
embeddings. So the adapter of such a model holds the whole head, which peft loads whatever the config says.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_PEFT_PREFIX = "base_model.model."
_ROWS = "token_adapter.trainable_tokens_delta"
# peft passes over these keys, which hold the rows of an adapter that has whole tables.
_OWN_IDS = "podtrain.token_ids"
_OWN_ROWS = "podtrain.token_rows."


@dataclass(frozen=True)
class TokenRows:
    """Some tokens' ids, and their rows, (ids, hidden_size), in each table by its name."""

    ids: list[int] = field(default_factory=list)
    by_table: dict[str, Tensor] = field(default_factory=dict)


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


def rows_in(model: Any, config: Any) -> TokenRows:
    """Returns the parameters that peft trains in place of the rows which its `config` names."""
    tables = config.trainable_token_indices or {}
    by_table = {name: model.get_submodule(f"{name}.{_ROWS}")["default"] for name in tables}
    return TokenRows(next(iter(tables.values()), []), by_table)


def without_rows(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns an adapter's other weights."""
    return {name: weight for name, weight in weights.items() if not name.endswith(_ROWS)}


def take_stored_rows(config: Any, weights: dict[str, Tensor]) -> TokenRows:
    """Removes the rows and any whole tables from a stored adapter's `weights`, and has its `config` name the rows."""
    if _OWN_IDS not in weights:
        tables = config.trainable_token_indices or {}
        keys = {name: f"{_PEFT_PREFIX}{name}.{_ROWS}" for name in tables}
        by_table = {name: weights.pop(key) for name, key in keys.items() if key in weights}
        return TokenRows(next(iter(tables.values()), []), by_table)

    ids = weights.pop(_OWN_IDS).tolist()
    by_table = {key.removeprefix(_OWN_ROWS): weights.pop(key) for key in list(weights) if key.startswith(_OWN_ROWS)}
    of_tables = tuple(f"{_PEFT_PREFIX}{name}." for name in by_table)
    for key in [key for key in weights if key.startswith(of_tables) or key.endswith(_ROWS)]:
        del weights[key]
    config.modules_to_save = [name for name in config.modules_to_save or () if name not in by_table] or None
    config.trainable_token_indices = dict.fromkeys(by_table, ids)
    return TokenRows(ids, by_table)


def with_whole_tables(
    model: Any, rows: TokenRows, config: dict[str, Any], weights: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the config and the weights of an adapter in a form in which peft leaves a falsely tied head apart.

    peft ties the head to the module of `get_input_embeddings` if that has rows. T5 and BART look their tokens up in
    further modules, which get the rows instead. Any other model's embeddings are stored whole.
    """
    from peft.utils import TrainableTokensWrapper

    embeddings = _name_of(model, model.get_input_embeddings())
    wrapped = (name for name, module in model.named_modules() if isinstance(module, TrainableTokensWrapper))
    lookups = [name for name in wrapped if name not in rows.by_table]
    whole = [name for name in rows.by_table if not (lookups and name == embeddings)]

    weights = without_rows(weights) | {_OWN_IDS: torch.tensor(rows.ids)}
    weights |= {f"{_OWN_ROWS}{name}": values for name, values in rows.by_table.items()}
    weights |= {f"{_PEFT_PREFIX}{name}.{_ROWS}": rows.by_table[embeddings] for name in lookups}
    for name in whole:
        table = model.get_submodule(name)
        parameters = dict(table.original_module.named_parameters()) | {"weight": table.weight}
        weights |= {f"{_PEFT_PREFIX}{name}.{part}": values for part, values in parameters.items()}
    # Given the full names of several tied modules, peft would leave them to follow the embeddings.
    indices = {name.rpartition(".")[2]: rows.ids for name in lookups}
    saved = [*(config["modules_to_save"] or ()), *whole]
    return config | {"modules_to_save": saved, "trainable_token_indices": indices or None}, weights


def _name_of(model: Any, module: Any) -> str:
    return next(str(name) for name, each in model.named_modules() if each is module)
