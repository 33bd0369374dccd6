"""Reads how a checkpoint is quantised from its config. This module imports no torch, so that `validate` is quick."""

from collections.abc import Mapping
from typing import Any

from train_entry.errors import InputError

_KEY = "quantization_config"
_METHODS = ("fp8", "mxfp8", "mxfp4")


class UnsupportedQuantization(InputError):
    """A model's weights are quantised in a way that podtrain cannot expand."""


def quantization_of(config: Mapping[str, Any], key: str, name: object) -> Mapping[str, Any] | None:
    """Returns the `quantization_config` in a model's config.json, if it has one. Errors name the model and its key."""
    quantization: Mapping[str, Any] | None = config.get(_KEY) or (config.get("text_config") or {}).get(_KEY)
    if not quantization:
        return None
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method not in _METHODS and not is_four_bits(quantization):
        method = "bitsandbytes' 8 bits" if method == "bitsandbytes" else method
        raise UnsupportedQuantization(
            f"{key}: {name} is quantised with {method or 'a method that its config does not name'}, and podtrain reads "
            "only fine-grained FP8, MXFP4 and bitsandbytes' 4 bits. Name the model that it was made from."
        )
    return quantization


def is_four_bits(quantization: object) -> bool:
    """Tells whether a `quantization_config` is that of bitsandbytes' 4 bits, which are NF4 or FP4."""
    return isinstance(quantization, dict) and quantization.get("load_in_4bit") is True


def without_quantization(hf_config: Any) -> Any:
    """Removes the `quantization_config` from a transformers config, so that it describes the expanded weights."""
    for each in (hf_config, getattr(hf_config, "text_config", hf_config)):
        getattr(each, "__dict__", {}).pop(_KEY, None)
    return hf_config
