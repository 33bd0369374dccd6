"""Adds a LoRA adapter to a model, and saves and loads it.

peft puts its layers into the transformers model, which stays the object that trains. `Adapter` holds the `PeftModel`.
"""

import copy
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from train_entry.distributed.deferred import values_of
from train_entry.distributed.forward_wrapping import skippable
from train_entry.errors import InputError, listed
from train_entry.models.config import Lora
from train_entry.models.lora.token_rows import (
    TokenRows,
    declare_untied,
    falsely_tied_head,
    merge_rows_without_waiting,
    rows_in,
    store_tables_whole,
    take_stored_rows,
    without_rows,
)
from train_entry.models.quantized.library import import_before_peft
from train_entry.models.sources import Base, loading
from train_entry.runs.weights.base_model import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_RECORD, MODEL_CONFIG
from train_entry.storage import Location

_TASK_TYPES = {
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
}


@dataclass
class AdapterPlan:
    """What a task has decided about the adapter of the model that it has built, besides the keys of `model.lora`."""

    model: Any
    base: Base
    auto_class: Any
    whole_modules: Sequence[str] = ()
    """The modules that train whole, such as a new head."""
    added_tokens: Sequence[int] = ()
    origin: Path | None = None
    """The folder of the adapter that this one continues."""
    keeps_tables_apart: bool = True
    """Whether a falsely tied head has rows of its own for the tokens that train."""
    unused_modules: Sequence[str] = ()
    """The modules that the task's data does not pass through, which get no adapter."""


@dataclass(frozen=True)
class Adapter:
    """The LoRA layers that are in `model`, with all that saving or merging them needs."""

    model: Any
    base: Base
    auto_class: Any
    wrapper: Any
    """peft's `PeftModel` around `model`."""
    falsely_tied_head: str | None
    """The name of a head that has weights of its own, although the config ties it to the embeddings."""


def add_adapter(plan: AdapterPlan, keys: Lora, untrained_tokens: Collection[int]) -> Adapter:
    """Freezes the plan's model, and adds the LoRA layers and the other weights that train."""
    import peft
    from transformers.pytorch_utils import Conv1D

    from train_entry.models.lora.targets import adapted_layers, token_tables

    model, whole, unused = plan.model, list(plan.whole_modules), list(plan.unused_modules)
    tokens = {*plan.added_tokens, *untrained_tokens}
    if stored := plan.origin and _StoredAdapter.read(plan.origin, "train.init_from"):
        _check_same_rank_and_alpha(stored.config, keys)
        whole = stored.config.modules_to_save or []
        unused = [name for name in unused if not any(f".{name}." in weight for weight in stored.weights)]
        tokens.update(stored.rows.ids)
    layers = adapted_layers(model, keys.targets, [*whole, *unused])
    tables = token_tables(model, [*whole, *unused], layers, bool(plan.added_tokens)) if tokens else []
    config = peft.LoraConfig(
        task_type=_TASK_TYPES.get(plan.auto_class.__name__.removeprefix("AutoModelFor")),
        r=keys.rank,
        lora_alpha=keys.effective_alpha,
        lora_dropout=keys.dropout,
        target_modules=layers,
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in layers),
        modules_to_save=whole or None,
        trainable_token_indices={name: sorted(tokens) for name in tables} or None,
    )
    adapter = _inject(plan, config, "model.lora")
    if stored:
        advice = "Give model.lora.targets the value that it was trained with."
        _load_weights(adapter, stored, "train.init_from", advice)
    return adapter


def load_adapter(model: Any, base: Base, auto_class: Any, folder: Path, key: str) -> Adapter:
    """Adds the adapter that was saved in `folder` to its base model."""
    stored = _StoredAdapter.read(folder, key)
    adapter = _inject(AdapterPlan(model, base, auto_class), stored.config, key)
    _load_weights(adapter, stored, key, "Its files are damaged, or come from different runs.")
    model.eval()
    return adapter


def save_adapter(adapter: Adapter, folder: Path) -> None:
    """Writes the adapter as peft does, with the model's config, its generation settings and the record of its base."""
    from train_entry.models.language.other_parts import class_with_all_parts

    model = adapter.model
    record, model_class, config = adapter.base.record, type(model), adapter.wrapper.active_peft_config
    values, weights, metadata = config.to_dict(), _weights(adapter), {"format": "pt"}
    tables = config.trainable_token_indices or {}
    if len(tables) > 2 or (tables and adapter.falsely_tied_head):  # which peft would tie, on loading or on resizing
        metadata = store_tables_whole(model, rows_in(model, config), values, weights)
    weights = {name: values_of(weight).detach().to("cpu", copy=True).contiguous() for name, weight in weights.items()}
    save_file(weights, folder / ADAPTER_WEIGHTS, metadata=metadata)

    hf_config = copy.deepcopy(model.config)
    hf_config.architectures = [model_class.__name__]
    hf_config.to_json_file(folder / MODEL_CONFIG)
    record.write(Location(str(folder / BASE_RECORD)))
    if model.can_generate():
        model.generation_config.save_pretrained(folder)

    values |= {"base_model_name_or_path": record.name, "revision": record.commit, "inference_mode": True}
    values["modules_to_save"] = set(values["modules_to_save"] or ()) or None
    if class_with_all_parts(adapter.auto_class, hf_config) is model_class:
        values["task_type"] = None  # by which peft would load the text part alone, under other names
    if values["task_type"] is None:  # `AutoPeftModel` then needs the class
        values["auto_mapping"] = {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}
    # peft writes its sets in an order that differs between processes.
    (folder / ADAPTER_CONFIG).write_text(json.dumps(values, default=sorted, indent=2, sort_keys=True) + "\n")


@dataclass(frozen=True)
class _StoredAdapter:
    """A saved adapter: peft's config, the tokens' rows, and the other weights."""

    config: Any
    rows: TokenRows
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, folder: Path, key: str) -> Self:
        import peft

        with loading(key, ADAPTER_CONFIG):
            config = peft.LoraConfig.from_pretrained(str(folder))
        config.inference_mode = False  # so that `requires_grad` marks what was trained
        with loading(key, ADAPTER_WEIGHTS), safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
            weights = {name: file.get_tensor(name) for name in list(file.keys())}
            return cls(config, take_stored_rows(config, weights, file.metadata() or {}), weights)


def _inject(plan: AdapterPlan, config: Any, key: str) -> Adapter:
    """Has peft put the layers of its `config` into the plan's model."""
    import peft
    from peft.tuners.lora import LoraLayer

    model, head = plan.model, falsely_tied_head(plan.model)
    if head and plan.keeps_tables_apart:
        declare_untied(model, head)
    config.base_model_name_or_path = None  # peft replaces it with the local folder, and warns if that differs
    import_before_peft()
    with loading(key, "the adapter"):
        wrapper = peft.get_peft_model(model, config)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            # peft casts each input to fp32, only for autocast to cast it back. Without autocast, `_cast_input` does it.
            layer.cast_input_dtype_enabled = False
    merge_rows_without_waiting(model)
    _keep_trained_weights_in_fp32(model)
    return Adapter(model, plan.base, plan.auto_class, wrapper, head)


def _keep_trained_weights_in_fp32(model: nn.Module) -> None:
    """Casts the weights that train beside a bf16 base to fp32, and has each layer cast its input to its own dtype."""
    if all(weight.dtype == torch.float32 for weight in model.parameters()):
        return
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    for module in model.modules():
        # A norm of the model's own does its own casts, and its output meets one of these layers.
        if isinstance(module, nn.Linear | nn.LayerNorm | TrainableTokensLayer):
            module.register_forward_pre_hook(_cast_input)


@skippable
def _cast_input(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    first = inputs[0] if inputs else None
    if module.weight is None or not (isinstance(first, Tensor) and first.is_floating_point()):
        return None
    if isinstance(module, nn.Linear) and torch.is_autocast_enabled(first.device.type):
        return None
    return first.to(module.weight.dtype), *inputs[1:]


def _check_same_rank_and_alpha(stored: Any, keys: Lora) -> None:
    for name, before, now in (("rank", stored.r, keys.rank), ("alpha", stored.lora_alpha, keys.effective_alpha)):
        if before != now:
            raise InputError(
                f"model.lora.{name}: it is {now:g}, and the adapter of train.init_from has {before:g}. "
                f"Set it to {before:g}."
            )


def _weights(adapter: Adapter) -> dict[str, Tensor]:
    import peft

    # Left to decide about the embeddings, peft would ask the hub, and store whole tables.
    return dict(peft.get_peft_model_state_dict(adapter.wrapper, save_embedding_layers=False))


def _load_weights(adapter: Adapter, stored: _StoredAdapter, key: str, advice: str) -> None:
    """Loads the stored weights, which must be exactly the adapter's. peft itself would pass over any that differ.

    The adapter may have rows for further tokens, which stay as they are.
    """
    import peft

    own_weights, own_rows = _weights(adapter), rows_in(adapter.model, adapter.wrapper.active_peft_config)
    rows = dict(stored.rows.by_table)
    if rows and (head := adapter.falsely_tied_head) and head in own_rows.by_table:
        rows.setdefault(head, next(iter(rows.values())))  # a head that has none was trained with the embeddings' rows
    expected = {name: weight.shape for name, weight in without_rows(own_weights).items()}
    if stored.rows.ids:
        expected |= {name: each[: len(stored.rows.ids)].shape for name, each in own_rows.by_table.items()}
    found = {name: weight.shape for name, weight in (stored.weights | rows).items()}
    problems = {
        "lacks": expected.keys() - found.keys(),
        "has the unexpected": found.keys() - expected.keys(),
        "has another shape for": {name for name in expected.keys() & found.keys() if expected[name] != found[name]},
    }
    for problem, names in problems.items():
        if names:
            shown = listed(sorted(name.removeprefix("base_model.model.") for name in names), 2)
            raise InputError(f"{key}: the adapter {problem} {shown}. {advice}")
    places = torch.tensor([own_rows.ids.index(token) for token in stored.rows.ids])
    with torch.no_grad():
        peft.set_peft_model_state_dict(adapter.wrapper, own_weights | stored.weights)
        for name, values in rows.items():
            own_rows.by_table[name].index_copy_(0, places, values)
