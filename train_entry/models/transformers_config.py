"""Constructs a transformers config from a stored one, or from a model type, with the experiment's overrides."""

import contextlib
import copy
import re
from typing import Any

import transformers

from train_entry.errors import InputError, quoted, suggestion
from train_entry.models.config import TransformerModel
from train_entry.models.quantized.methods import without_quantization
from train_entry.models.sources import ModelSource, config_class_of, without_remote_code
from train_entry.runs.build_settings import BuildSettings
from train_entry.storage.model_files import MODEL_CONFIG

_DEPTH = "num_hidden_layers"
_PER_LAYER = re.compile(r"layer|attention_window")
_NEED_A_LAYER = ("deberta-v2", "longformer", "modernbert")


def stored_config(model_class: Any, source: ModelSource) -> Any:
    """Returns the transformers config that a pretrained model comes with, as it is once the weights are loaded."""
    config_class = config_class_of(model_class)
    if source.is_adapter:
        return config_class.from_pretrained(str(source.folder() / MODEL_CONFIG), **without_remote_code(config_class))
    source.quantization()  # refuses a model whose weights cannot be expanded, before they are fetched
    return without_quantization(source.load(config_class))


def build_config(
    model_config: TransformerModel,
    model_class: Any,
    stored: Any,
    tokenizer: Any,
    head_config: dict[str, Any],
    settings: BuildSettings,
) -> Any:
    """Returns the config for training. `stored` is that of the pretrained model, and None for a model from scratch.

    A value that the config's class derives from others, such as the size of an attention head, follows the overrides,
    unless the run's `settings` say otherwise.
    """
    overrides = dict(model_config.config)
    model_type = overrides.pop("model_type", None)
    base = stored or _default_config(model_class, model_type)
    values = base.to_dict()
    for name in model_config.config:
        if not hasattr(base, name):
            raise InputError(f"model.config.{name}: {base.model_type} has no such key. {suggestion(name, values)}")

    padding = _padding_id(tokenizer) if settings.borrows_padding_id else tokenizer.pad_token_id
    if stored is None:
        special = {
            "pad_token_id": padding,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        }
        supported = {name: token for name, token in special.items() if hasattr(base, name)}
        overrides = {"vocab_size": len(tokenizer)} | supported | overrides
    elif getattr(base, "pad_token_id", 0) is None:
        overrides.setdefault("pad_token_id", padding)
    if model_config.dropout is not None:
        overrides |= {name: model_config.dropout for name in values if _is_dropout_rate(name, values[name])}

    if settings.derives_config_values and (model_config.config or _DEPTH in head_config):
        values = _without_derived(type(base), values) if stored else {}
    depth_key = base.attribute_map.get(_DEPTH, _DEPTH)
    values |= {base.attribute_map.get(name, name): value for name, value in overrides.items()}
    stored_depth = getattr(base, _DEPTH, None)
    depth = values.get(depth_key, stored_depth)
    if _DEPTH in head_config and head_config[_DEPTH] > depth:
        raise InputError(f"model.layer: the model has layers 0 to {depth}, and no layer {head_config[_DEPTH]}.")
    if head_config.get(_DEPTH) == 0 and base.model_type in _NEED_A_LAYER:
        raise InputError(
            f"model.layer: transformers cannot run a {base.model_type} model with no layer. Use 1 or more."
        )
    values |= {base.attribute_map.get(name, name): value for name, value in head_config.items()}
    for name, value in values.items():
        if isinstance(value, list) and _PER_LAYER.search(name) and len(value) in (stored_depth, depth):
            values[name] = value[: values.get(depth_key)]
    return type(base).from_dict(copy.deepcopy(values))


def _default_config(model_class: Any, model_type: Any) -> Any:
    if own_class := getattr(model_class, "config_class", None):
        return own_class()
    if model_type not in transformers.CONFIG_MAPPING:
        hint = suggestion(str(model_type), transformers.CONFIG_MAPPING.keys())
        raise InputError(f"model.config.model_type: transformers has no {quoted(model_type)}. {hint}")
    return transformers.CONFIG_MAPPING[model_type]()


def _without_derived(config_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values without those that the config class derives from the others."""

    def constructed(given: dict[str, Any]) -> Any:
        return config_class.from_dict(copy.deepcopy(given)).to_dict()

    expected = constructed(values)
    for name in list(values):
        fewer = {other: value for other, value in values.items() if other != name}
        with contextlib.suppress(Exception):  # each class has errors of its own for values that do not fit together
            if constructed(fewer) == expected:
                values = fewer
    return values


def _padding_id(tokenizer: Any) -> int | None:
    """Returns the id to pad with. The tokenizers of most decoders have no padding token, so another one serves."""
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    return next((token for token in candidates if token is not None), None)


def _is_dropout_rate(name: str, value: Any) -> bool:
    return ("dropout" in name or "pdrop" in name) and type(value) in (int, float)
