"""The parts of a decoder that take images or sound. Training on text keeps them as they are."""

from typing import Any

import transformers


def class_with_all_parts(cls: Any, hf_config: Any) -> Any:
    """Returns the class that a model was saved from, where the Auto class `cls` would load only its text part."""
    if cls is not transformers.AutoModelForCausalLM or type(hf_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return cls
    if transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(hf_config)].config_class is type(hf_config):
        return cls
    saved_from = getattr(transformers, next(iter(hf_config.architectures or ()), ""), None)
    return saved_from if saved_from and saved_from.config_class is type(hf_config) else cls


def other_parts(model: Any) -> list[str]:
    """Names the outermost modules of a decoder that text does not pass through."""
    if model.config.is_encoder_decoder or model.config.get_text_config() is model.config:
        return []
    for_text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    parts: list[str] = []
    for name, module in model.named_modules():
        weights = set(module.parameters())
        if weights and weights.isdisjoint(for_text) and not name.startswith(tuple(f"{part}." for part in parts)):
            parts.append(name)
    return parts
