"""The pipeline's stage "adapt", and the saving, loading and merging of the adapter that it adds.

peft puts its layers into the transformers model, which stays the object that trains. Its `PeftModel` is kept aside.
"""

import copy
import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from train_entry.distributed.deferred import values_of
from train_entry.distributed.strategy import leave_out_frozen_weights
from train_entry.errors import InputError, listed
from train_entry.models.config import Lora
from train_entry.models.mixed_dtypes import keep_trained_weights_in_fp32
from train_entry.models.sources import Base, loading
from train_entry.runs.base_model import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_RECORD, MODEL_CONFIG
from train_entry.storage import Location

_ATTRIBUTE = "podtrain_adapter"
_TASK_TYPES = {
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
}


@dataclass
class Adapter:
    """What a model's adapter needs besides `model.lora`. The task attaches it to the model that it has loaded."""

    base: Base
    auto_class: Any = None
    whole_modules: Sequence[str] = ()
    """The modules that train whole, such as a new head."""
    added_tokens: Sequence[int] = ()
    untrained_tokens: Callable[[Any], list[int]] = lambda model: []
    origin: Path | None = None
    """The folder of the adapter that this one continues."""
    wrapper: Any = field(default=None, init=False)
    """peft's `PeftModel`, once the layers are in place."""

    def attach_to(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self


def adapter_of(model: nn.Module) -> Adapter | None:
    """Returns the model's adapter, or None for a model without LoRA."""
    return vars(model).get(_ATTRIBUTE)


def adapt(model: Any, keys: Lora) -> None:
    """Freezes the model, and adds the LoRA layers and the other weights that train."""
    import peft
    from transformers.pytorch_utils import Conv1D

    from train_entry.models.lora_targets import adapted_layers, token_tables

    adapter = adapter_of(model)
    if adapter is None:
        raise InputError("model.lora: the task's build_model() must return the model that its parent class builds.")
    whole, tokens = list(adapter.whole_modules), {*adapter.added_tokens, *adapter.untrained_tokens(model)}
    if adapter.origin:
        stored = _stored_config(adapter.origin, "train.init_from")
        _check_continues(stored, keys)
        whole = stored.modules_to_save or []
        tokens.update(*(stored.trainable_token_indices or {}).values())
    layers = adapted_layers(model, keys.targets, whole)
    tables = token_tables(model, whole, layers, bool(adapter.added_tokens)) if tokens else []
    config = peft.LoraConfig(
        task_type=_TASK_TYPES.get(adapter.auto_class.__name__.removeprefix("AutoModelFor")),
        r=keys.rank,
        lora_alpha=keys.effective_alpha,
        lora_dropout=keys.dropout,
        target_modules=layers,
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in layers),
        modules_to_save=whole or None,
        trainable_token_indices={name: sorted(tokens) for name in tables} or None,
    )
    _inject(model, adapter, config, "model.lora")
    if adapter.origin:
        advice = "Give model.lora.targets and model.added_tokens the values that it was trained with."
        _load_weights(adapter, adapter.origin, "train.init_from", advice)
    leave_out_frozen_weights(model)


def load_adapter(model: Any, base: Base, folder: Path, key: str) -> None:
    """Adds the adapter that was saved in `folder` to its base model."""
    adapter = Adapter(base)
    adapter.attach_to(model)
    _inject(model, adapter, _stored_config(folder, key), key)
    _load_weights(adapter, folder, key, "Its files are damaged, or come from different runs.")
    model.eval()


def save_adapter(model: Any, adapter: Adapter, folder: Path) -> None:
    """Writes the adapter as peft does, with the model's config, its generation settings and the record of its base."""
    record, model_class = adapter.base.record, type(model)
    weights = {
        name: values_of(weight).detach().to("cpu", copy=True).contiguous() for name, weight in _weights(adapter).items()
    }
    save_file(weights, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    values = adapter.wrapper.active_peft_config.to_dict()
    values |= {"base_model_name_or_path": record.name, "revision": record.commit, "inference_mode": True}
    values["modules_to_save"] = set(values["modules_to_save"] or ()) or None
    if values["task_type"] is None:  # `AutoPeftModel` then needs the class
        values["auto_mapping"] = {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}
    # peft writes its sets in an order that differs between processes.
    (folder / ADAPTER_CONFIG).write_text(json.dumps(values, default=sorted, indent=2, sort_keys=True) + "\n")
    hf_config = copy.deepcopy(model.config)
    hf_config.architectures = [model_class.__name__]
    hf_config.to_json_file(folder / MODEL_CONFIG)
    record.write(Location(str(folder / BASE_RECORD)))
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def merged(model: Any, adapter: Adapter) -> Any:
    """Returns the plain model in fp32, with the adapter added into its weights. `model` itself is changed.

    A small update would be rounded away in bf16. Each sum is made in float64, and so is rounded only once.
    """
    from peft.tuners.lora import LoraLayer

    model.float()
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.double().merge()
            layer.float()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that those layers are merged already
        plain = adapter.wrapper.merge_and_unload()
    del vars(model)[_ATTRIBUTE]
    return plain


def _inject(model: Any, adapter: Adapter, config: Any, key: str) -> None:
    import peft

    config.base_model_name_or_path = None  # peft replaces it with the local folder, and warns if that differs
    with loading(key, "the adapter"):
        adapter.wrapper = peft.get_peft_model(model, config)
    keep_trained_weights_in_fp32(model)


def _stored_config(folder: Path, key: str) -> Any:
    import peft

    with loading(key, ADAPTER_CONFIG):
        config = peft.LoraConfig.from_pretrained(str(folder))
    config.inference_mode = False  # so that `requires_grad` marks what was trained
    return config


def _check_continues(stored: Any, keys: Lora) -> None:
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


def _load_weights(adapter: Adapter, folder: Path, key: str, advice: str) -> None:
    """Loads the stored weights, which must be exactly the adapter's. peft itself would pass over any that differ."""
    import peft

    with loading(key, ADAPTER_WEIGHTS):
        stored = load_file(folder / ADAPTER_WEIGHTS)
    own = _weights(adapter)
    problems = {
        "lacks": own.keys() - stored.keys(),
        "has the unexpected": stored.keys() - own.keys(),
        "has another shape for": {name for name in own.keys() & stored.keys() if own[name].shape != stored[name].shape},
    }
    for problem, names in problems.items():
        if names:
            shown = listed(sorted(name.removeprefix("base_model.model.") for name in names), 2)
            raise InputError(f"{key}: the adapter {problem} {shown}. {advice}")
    with torch.no_grad():
        peft.set_peft_model_state_dict(adapter.wrapper, stored)
