"""Reads a saved adapter, holds `model.lora` to it, and loads its weights into a model."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor

from train_entry.distributed.deferred import is_deferring
from train_entry.errors import InputError, listed
from train_entry.models.config import ALL_LINEAR, Lora
from train_entry.models.lora.targets import Targets, choose_targets
from train_entry.models.lora.token_rows import (
    PEFT_PREFIX,
    TokenRows,
    row_ids,
    rows_in,
    table_names,
    take_stored_rows,
    without_rows,
)
from train_entry.models.quantized.library import import_before_peft
from train_entry.models.sources import loading
from train_entry.storage.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_CONFIG

_WRAPPED = (".base_layer", ".original_module", ".token_adapter")
"""The names under which peft's layers hold the module that they replace."""
_DOES_NOT_FIT = "Its files are damaged, or it was trained on another base."
_PEFT_NAMES = {"rank": "r", "alpha": "lora_alpha", "use_dora": "use_dora", "use_rslora": "use_rslora"}


@dataclass(frozen=True)
class StoredAdapter:
    """A saved adapter: peft's config, the tokens' rows, and the other weights."""

    key: str
    """The experiment key that names it."""
    config: Any
    rows: TokenRows
    row_tables: list[str]
    """The tables in which its config says that it has rows."""
    weights: dict[str, Tensor]
    vocabulary_size: int

    @classmethod
    def read(cls, folder: Path, key: str) -> Self:
        import_before_peft()
        import peft

        from train_entry.models.export.stored import tensors_in_file

        with loading(key, ADAPTER_CONFIG):
            config = peft.PeftConfig.from_pretrained(str(folder))
        config.inference_mode = False  # so that `requires_grad` marks what was trained
        with loading(key, ADAPTER_WEIGHTS), safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
            if is_deferring():
                weights = {name: each[...] for name, each in tensors_in_file(folder / ADAPTER_WEIGHTS).items()}
            else:
                weights = {name: file.get_tensor(name) for name in list(file.keys())}
            rows = take_stored_rows(config, weights, file.metadata() or {})
        with loading(key, MODEL_CONFIG):
            sizes = json.loads((folder / MODEL_CONFIG).read_bytes())
            vocabulary_size = (sizes.get("text_config") or sizes).get("vocab_size", 0)
        return cls(key, config, rows, list(row_ids(config)), weights, vocabulary_size)

    def check_keys(self, model: Any, keys: Lora, unused: Sequence[str]) -> Targets | None:
        """Refuses a rank, an alpha or a variant that the experiment names, and that this adapter does not have.

        Returns the targets in the plain `model` for `check_targets`, if the experiment names any.
        """
        for name, peft_name in _PEFT_NAMES.items():
            asked, own = getattr(keys, name), getattr(self.config, peft_name, None)
            if name in keys.model_fields_set and asked is not None and asked != (own or False):
                shown = [f"{each:g}" if type(each) is float else str(each).lower() for each in (asked, own)]
                raise InputError(
                    f"model.lora.{name}: it is {shown[0]}, and the adapter of {self.key} has {shown[1]}. "
                    "Remove the key, so that the adapter's value holds."
                )
        left_out = [*unused, *(name for name, _ in model.named_modules() if self.trains_whole(name))]
        return choose_targets(model, keys.targets, left_out, True) if "targets" in keys.model_fields_set else None

    def check_targets(self, wrapper: Any, keys: Lora, asked: Targets | None, unused: Sequence[str]) -> None:
        """Refuses targets that the experiment names, if they are not those of this adapter's `PeftModel`.

        Trainers differ on whether a name reaches a mixture's experts, and on what else `all-linear` takes.
        """
        if asked is None:
            return
        layers, parameters = wrapper.base_model.targeted_module_names, wrapper.base_model.targeted_parameter_names
        found, towers = {*layers, *parameters}, tuple(f"{name}." for name in unused)
        lacking = {*asked.layers, *(asked.parameters if parameters or not asked.layers else ())} - found
        further = {name for name in found - {*asked.layers, *asked.parameters} if not name.startswith(towers)}
        if lacking or (further and keys.targets != ALL_LINEAR):
            raise InputError(
                f"model.lora.targets: the adapter of {self.key} {'lacks' if lacking else 'also has'} "
                f"{listed(sorted(lacking or further), 2)}. Remove the key, so that the adapter's targets hold."
            )

    def trains_whole(self, module: str) -> bool:
        """Tells whether the adapter has a trained copy of the module. peft knows those by the ends of their names."""
        return module.endswith(tuple(self.config.modules_to_save or ()))

    def changes(self, module: str) -> bool:
        """Tells whether the adapter has a copy of the module, or low-rank factors for it."""
        own = (
            unwrapped(key).removeprefix(f"{module}.")
            for key in self.weights
            if key.startswith(f"{PEFT_PREFIX}{module}.")
        )
        return self.trains_whole(module) or any(name not in ("weight", "bias") for name in own)

    @torch.no_grad()
    def replace_tables(self, model: Any) -> set[str]:
        """Gives the base the embeddings and the head that peft saves after a resize. Returns their weights' names.

        They stay frozen. Rows for tokens that were added since stay as they are.
        """
        replaced = set()
        tables = table_names(model)
        for key, values in self.weights.items():
            module, _, part = (name := unwrapped(key)).rpartition(".")
            is_trained_copy = key == f"{PEFT_PREFIX}{name}" and self.trains_whole(module)
            if module in tables and part in ("weight", "bias") and not is_trained_copy:
                own = model.get_parameter(name)
                if own.shape[1:] != values.shape[1:] or len(own) < len(values):
                    raise InputError(f"{self.key}: the adapter has another shape for {name}. {_DOES_NOT_FIT}")
                own[: len(values)].copy_(values)
                replaced.add(name)
        return replaced

    def load_into(
        self, wrapper: Any, falsely_tied_head: str | None, replaced: Collection[str], new_modules: Collection[str] = ()
    ) -> None:
        """Loads the weights, which must be exactly those of the `PeftModel`. peft would pass over any that differ.

        That may have rows for further tokens and `new_modules`, which stay as they are. `replaced` is the result of
        `replace_tables`.
        """
        import peft
        from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

        config = wrapper.active_peft_config
        own_weights, own_rows = adapter_weights(wrapper), rows_in(wrapper.get_base_model(), config)
        with loading(self.key, ADAPTER_WEIGHTS):  # of modules that transformers has since renamed or fused
            weights = convert_peft_adapter_state_dict_for_transformers(wrapper, config, self.weights)
        weights = {key: each for key, each in weights.items() if key in own_weights or unwrapped(key) not in replaced}
        rows = dict(self.rows.by_table)
        if rows and falsely_tied_head and falsely_tied_head in own_rows.by_table:
            rows.setdefault(falsely_tied_head, next(iter(rows.values())))  # it was trained with the embeddings' rows
        new = tuple(f"{PEFT_PREFIX}{name}." for name in new_modules)
        expected = {key: each.shape for key, each in without_rows(own_weights).items() if not key.startswith(new)}
        expected |= {name: own_rows.by_table[name][: len(self.rows.ids)].shape for name in {*self.row_tables, *rows}}
        _check_shapes(expected, {name: weight.shape for name, weight in (weights | rows).items()}, self.key)
        places = torch.tensor([own_rows.ids.index(token) for token in self.rows.ids])
        with torch.no_grad():
            peft.set_peft_model_state_dict(wrapper, own_weights | weights)
            for name, values in rows.items():
                own_rows.by_table[name].index_copy_(0, places, values.to(own_rows.by_table[name]))


def adapter_weights(wrapper: Any) -> dict[str, Tensor]:
    """Returns the weights of a `PeftModel`'s adapter, under the names that they have in its file."""
    import peft

    # Left to decide about the embeddings, peft would ask the hub, and store whole tables.
    return dict(peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False))


def unwrapped(key: str) -> str:
    """Returns the name that one of peft's has in the model without an adapter."""
    for part in _WRAPPED:
        key = key.replace(f"{part}.", ".")
    return key.removeprefix(PEFT_PREFIX)


def _check_shapes(expected: Mapping[str, torch.Size], found: Mapping[str, torch.Size], key: str) -> None:
    problems = {
        "lacks": expected.keys() - found.keys(),
        "has the unexpected": found.keys() - expected.keys(),
        "has another shape for": {name for name in expected.keys() & found.keys() if expected[name] != found[name]},
    }
    for problem, names in problems.items():
        if names:
            shown = listed(sorted(name.removeprefix(PEFT_PREFIX) for name in names), 2)
            raise InputError(f"{key}: the adapter {problem} {shown}. {_DOES_NOT_FIT}")
