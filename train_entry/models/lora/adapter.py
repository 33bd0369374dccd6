"""Adds a LoRA adapter to a model, and saves and loads it.

peft puts its layers into the transformers model, which stays the object that trains. `Adapter` holds the `PeftModel`.
"""

import copy
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from train_entry.distributed.deferred import values_of
from train_entry.distributed.forward_wrapping import skippable
from train_entry.errors import InputError
from train_entry.models.config import Lora
from train_entry.models.lora.foreign import TASK_TYPES
from train_entry.models.lora.stored import StoredAdapter, adapter_weights, unwrapped
from train_entry.models.lora.targets import Targets, choose_targets, token_tables
from train_entry.models.lora.token_rows import (
    declare_untied,
    falsely_tied_head,
    merge_rows_without_waiting,
    row_ids,
    rows_in,
    store_tables_whole,
    table_names,
)
from train_entry.models.quantized.four_bits import expansion_of
from train_entry.models.quantized.library import import_before_peft
from train_entry.models.sources import Base, loading
from train_entry.runs.build_settings import BuildSettings
from train_entry.runs.starting.adapter_bases import INIT_FROM
from train_entry.storage import Location
from train_entry.storage.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_RECORD, MODEL_CONFIG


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
    settings: BuildSettings = field(default_factory=BuildSettings)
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
    replaced_weights: Collection[str] = ()
    """The frozen weights that came with the adapter in place of the base's, by their names in the plain model."""


def add_adapter(plan: AdapterPlan, keys: Lora, untrained_tokens: Callable[[], Collection[int]] = tuple) -> Adapter:
    """Freezes the plan's model, and adds the LoRA layers and the other weights that train.

    `untrained_tokens` finds the tokens whose rows should train, besides those that the run adds.
    """
    if plan.origin:
        return _continue_adapter(plan, keys, StoredAdapter.read(plan.origin, INIT_FROM), untrained_tokens)
    import peft
    from transformers.pytorch_utils import Conv1D

    model, left_out = plan.model, [*plan.whole_modules, *plan.unused_modules]
    targets = _targets(model, keys, left_out, plan.settings)
    tokens = {*plan.added_tokens, *untrained_tokens()}
    tables = token_tables(model, left_out, targets.layers, bool(plan.added_tokens)) if tokens else []
    config = peft.LoraConfig(
        task_type=TASK_TYPES.get(plan.auto_class.__name__),
        r=keys.rank,
        lora_alpha=keys.effective_alpha,
        use_dora=keys.use_dora,
        use_rslora=keys.use_rslora,
        target_modules=targets.layers,
        target_parameters=targets.parameters or None,
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in targets.layers),
        modules_to_save=list(plan.whole_modules) or None,
        trainable_token_indices={name: sorted(tokens) for name in tables} or None,
    )
    return _with_dropout(_inject(plan, config, "model.lora"), keys.dropout)


def load_adapter(model: Any, base: Base, auto_class: Any, folder: Path, key: str) -> Adapter:
    """Adds the adapter that was saved in `folder` to its base model."""
    stored = StoredAdapter.read(folder, key)
    replaced = stored.replace_tables(model)
    adapter = _inject(AdapterPlan(model, base, auto_class), stored.config, key, replaced)
    stored.load_into(adapter.wrapper, adapter.falsely_tied_head, replaced)
    model.eval()
    return adapter


def count_weights(model: Any, keys: Lora, unused: Sequence[str], origin: Path | None, settings: BuildSettings) -> int:
    """Returns the size of the adapter that a model on the meta device would get, after the checks of `add_adapter`."""
    if origin is None:
        return _targets(model, keys, unused, settings).adapter_size(model, keys)
    stored = StoredAdapter.read(origin, INIT_FROM)
    asked = stored.check_keys(model, keys, unused)
    stored.check_targets(_peft_model(model, stored.config, INIT_FROM), keys, asked, unused)
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def save_adapter(adapter: Adapter, folder: Path) -> None:
    """Writes the adapter as peft does, with the model's config, its generation settings and the record of its base."""
    from train_entry.models.language.other_parts import class_with_all_parts

    model = adapter.model
    record, model_class, config = adapter.base.record, type(model), adapter.wrapper.active_peft_config
    values, weights, metadata = config.to_dict(), adapter_weights(adapter.wrapper), {"format": "pt"}
    if replaced := adapter.replaced_weights:
        of_model = adapter.wrapper.state_dict()
        weights = {key: of_model[key] for key in of_model if unwrapped(key) in replaced} | weights
    tables = row_ids(config)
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


def _targets(model: Any, keys: Lora, left_out: Sequence[str], settings: BuildSettings) -> Targets:
    targets = choose_targets(model, keys.targets, left_out, settings.adapts_experts)
    if keys.use_dora and targets.parameters:
        raise InputError(
            "model.lora.use_dora: peft has no DoRA for a mixture's experts and routers. Remove the key, or name other "
            "layers in model.lora.targets, such as [q_proj, k_proj, v_proj, o_proj]."
        )
    return targets


def _continue_adapter(
    plan: AdapterPlan, keys: Lora, stored: StoredAdapter, untrained_tokens: Callable[[], Collection[int]]
) -> Adapter:
    """Does the work of `add_adapter` with the stored adapter's own config and weights."""
    model, config = plan.model, stored.config
    asked = stored.check_keys(model, keys, plan.unused_modules)
    replaced = stored.replace_tables(model)
    new_modules = [name for name in plan.whole_modules if not stored.trains_whole(name)]
    config.modules_to_save = [*(config.modules_to_save or ()), *new_modules] or None
    _add_token_rows(plan, stored, untrained_tokens)
    adapter = _inject(plan, config, INIT_FROM, replaced)
    stored.check_targets(adapter.wrapper, keys, asked, plan.unused_modules)
    stored.load_into(adapter.wrapper, adapter.falsely_tied_head, replaced, new_modules)
    for name in plan.unused_modules:  # text gives their adapters no gradient, so those would only decay
        model.get_submodule(name).requires_grad_(False)
    return _with_dropout(adapter, keys.dropout)


def _add_token_rows(plan: AdapterPlan, stored: StoredAdapter, untrained_tokens: Callable[[], Collection[int]]) -> None:
    """Has the stored config name the rows that this run trains, besides those that it has."""
    model, config = plan.model, stored.config
    changed = [name for name in table_names(model) if stored.changes(name)]
    embeddings = model.get_input_embeddings().weight
    changes_embeddings = any(model.get_submodule(name).weight is embeddings for name in changed)
    if changes_embeddings or not hasattr(config, "trainable_token_indices"):  # peft can give such an adapter no rows
        if any(token >= stored.vocabulary_size for token in plan.added_tokens):
            raise InputError(
                f"model.added_tokens: the adapter of {INIT_FROM} is of a kind that cannot learn further tokens. "
                "Merge it, and name the merged model in model.pretrained."
            )
    elif tokens := {*stored.rows.ids, *plan.added_tokens, *untrained_tokens()}:
        whole = [name for name, _ in model.named_modules() if stored.trains_whole(name)]
        adapted = [name for name in changed if name not in whole]
        tables = token_tables(model, [*whole, *plan.unused_modules], adapted, bool(plan.added_tokens))
        config.trainable_token_indices = {name: sorted(tokens) for name in tables}


def _with_dropout(adapter: Adapter, rate: float) -> Adapter:
    """Gives the adapters of linear layers dropout. peft has none for experts, and refuses a config with both."""
    config = adapter.wrapper.active_peft_config
    if not hasattr(config, "lora_dropout"):
        if rate:
            raise InputError(f"model.lora.dropout: the adapter of {INIT_FROM} is no LoRA. Remove the key.")
        return adapter
    config.lora_dropout = 0.0 if config.target_parameters else rate
    for layer in adapter.model.modules():
        if "default" in getattr(layer, "lora_A", ()) and not hasattr(layer, "parameter_name"):
            layer.lora_dropout["default"] = nn.Dropout(rate) if rate else nn.Identity()
    return adapter


def _inject(plan: AdapterPlan, config: Any, key: str, replaced_weights: Collection[str] = ()) -> Adapter:
    """Has peft put the layers of its `config` into the plan's model."""
    model, head = plan.model, falsely_tied_head(plan.model)
    start = str(getattr(config, "init_lora_weights", "")).lower()
    if start in ("pissa", "olora") and any(map(expansion_of, model.parameters())):
        raise InputError(
            f"{key}: init_lora_weights: {start} changes the weights of its base, which cannot be in 4 bits then. "
            "Remove model.dtype, and name an unquantised base."
        )
    if head and plan.settings.keeps_tables_apart:
        declare_untied(model, head)
    wrapper = _peft_model(model, config, key)
    for layer in model.modules():
        # peft casts each input to fp32, only for autocast to cast it back. Without autocast, `_cast_input` does it.
        # DoRA would take its norms in the input's type.
        if hasattr(layer, "lora_A") and not layer.lora_magnitude_vector:
            layer.cast_input_dtype_enabled = False
    merge_rows_without_waiting(model)
    _keep_trained_weights_in_fp32(model)
    return Adapter(model, plan.base, plan.auto_class, wrapper, head, replaced_weights)


def _peft_model(model: Any, config: Any, key: str) -> Any:
    import_before_peft()
    import peft

    config.base_model_name_or_path = None  # peft replaces it with the local folder, and warns if that differs
    with loading(key, "the adapter"):
        wrapper = peft.get_peft_model(model, config)
    if hasattr(config, "target_parameters") and any(hasattr(module, "_apply_gate") for module in model.modules()):
        # peft shortens the names, and on loading would take a short one, such as down_proj, for the experts' too.
        config.target_modules = set(wrapper.base_model.targeted_module_names)
    return wrapper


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
