"""The parts of a model that take images or sound. Training on text keeps them as they are."""

from pathlib import Path
from typing import Any

import transformers

MULTIMODAL_DECODERS = ("llava", "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe")
"""The model types that `AutoModelForCausalLM` does not know, and that are plain decoders when they are given text."""
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def class_with_all_parts(cls: Any, hf_config: Any) -> Any:
    """Returns the class that a model was saved from, where the Auto class `cls` loads its text part at most."""
    if cls is transformers.AutoModelForCausalLM and hf_config.model_type in MULTIMODAL_DECODERS:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(hf_config)]
    if cls is not transformers.AutoModelForCausalLM or type(hf_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return cls
    if transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(hf_config)].config_class is type(hf_config):
        return cls
    saved_from = getattr(transformers, next(iter(hf_config.architectures or ()), ""), None)
    return saved_from if saved_from and saved_from.config_class is type(hf_config) else cls


def other_parts(model: Any) -> list[str]:
    """Names the outermost modules that text does not pass through, in a model that has a text model among others."""
    if model.config.is_encoder_decoder:
        holder = model.get_encoder()
    elif model.can_generate():
        holder = model
    elif (holder := model.base_model) is model:  # its head could not be told from such a part
        return []
    if not isinstance(holder, transformers.PreTrainedModel) or holder.config.get_text_config() is holder.config:
        return []
    for_text = (holder.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    unused = set(holder.parameters()).difference(*(module.parameters() for module in for_text if module is not None))
    parts: list[str] = []
    for name, module in model.named_modules():
        weights = set(module.parameters())
        if weights and weights <= unused and not name.startswith(tuple(f"{part}." for part in parts)):
            parts.append(name)
    return parts


def freeze_other_parts(model: Any) -> list[str]:
    """Freezes the `other_parts`, which would get optimizer state and shrink by weight decay. Returns their names."""
    parts = other_parts(model)
    for name in parts:
        model.get_submodule(name).requires_grad_(False)
    return parts


def copy_processor_files(source: Path, target: Path) -> None:
    """Copies the files that say how a model's images or sound are prepared."""
    for name in _PROCESSOR_FILES:
        if (file := source / name).exists():
            (target / name).write_bytes(file.read_bytes())
