"""Decides whether Ollama's own converter reads an export rightly, and adds to its files what that converter needs."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open

from train_entry.commands.ollama.vocabulary import TokenizerFiles

GGUF = "model.gguf"
_CONVERT = f"llama.cpp's `convert_hf_to_gguf.py DIR --outfile DIR/{GGUF}`"


@dataclass(frozen=True)
class _Converter:
    """What Ollama's converter does for an architecture."""

    old_rope_types: tuple[str, ...] | None = None
    """The kinds of RoPE that it follows, if it reads only the keys of transformers 4."""
    has_own_tokenizer: bool = True
    """Whether it knows how the family splits text. Otherwise it guesses that from `tokenizer.json`."""
    needed_tensor: str | None = None
    """The start of a name that published weights have, and that transformers may save differently."""


CONVERTERS = {
    "LlamaForCausalLM": _Converter(("default", "linear", "llama3"), has_own_tokenizer=False),
    "Qwen2ForCausalLM": _Converter(("default",), has_own_tokenizer=False),
    "Gemma3ForCausalLM": _Converter(("default",)),
    "Olmo3ForCausalLM": _Converter(("default", "yarn")),
    "Gemma3ForConditionalGeneration": _Converter(needed_tensor="vision_tower.vision_model."),
    "Gemma4ForConditionalGeneration": _Converter(),
    "Ministral3ForCausalLM": _Converter(),
    "Mistral3ForConditionalGeneration": _Converter(),
    "Qwen3_5ForConditionalGeneration": _Converter(),
    "Qwen3_5MoeForConditionalGeneration": _Converter(),
    "Lfm2ForCausalLM": _Converter(),
}
"""The architectures for which the long tests hold Ollama's import to transformers."""


@dataclass(frozen=True)
class Import:
    """What a Modelfile's `FROM` names, and what the user must know about it."""

    source: str
    problems: list[str] = field(default_factory=list)


def prepare_import(folder: Path, config: Mapping[str, Any], tokenizer: TokenizerFiles) -> Import:
    """Returns the folder itself if Ollama can convert it, and otherwise the file that llama.cpp's converter writes."""
    architecture = (config.get("architectures") or [config["model_type"]])[0]
    if architecture.startswith("Gemma") and not architecture.startswith("Gemma4") and tokenizer.has_byte_fallback:
        tokenizer.write_sentencepiece_model()
    if architecture.startswith("Gemma4"):
        update_json(folder / "config.json", _old_gemma4_keys(config))
    converter = CONVERTERS.get(architecture)
    if converter is None:
        return _through_gguf(architecture)
    if obstacle := _obstacle(converter, folder, config, tokenizer):
        return _through_gguf(f"{architecture} with {obstacle}")

    problems = []
    if converter.old_rope_types:
        update_json(folder / "config.json", _old_rope_keys(config))
    if not (converter.has_own_tokenizer or tokenizer.has_pattern_that_ollama_knows):
        tokenizer.name_qwen2_pattern()
        problems.append(
            "Ollama lacks this tokenizer's rule for splitting text, and the nearest one gives other tokens for blank "
            f"or indented lines. For the same tokens there, run {_CONVERT}, and name that file after FROM."
        )
    return Import(".", problems)


def update_json(file: Path, values: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(json.loads(file.read_bytes()) | dict(values), indent=2, sort_keys=True) + "\n")


def _through_gguf(what: str) -> Import:
    return Import(f"./{GGUF}", [f"Ollama cannot be relied on to import {what}. Run {_CONVERT} before `ollama create`."])


def _obstacle(converter: _Converter, folder: Path, config: Mapping[str, Any], tokenizer: TokenizerFiles) -> str | None:
    """Returns what the converter would get wrong, most of it without a word."""
    if converter.old_rope_types and (kind := _rope(config).get("rope_type", "default")) not in converter.old_rope_types:
        return f"RoPE of type {kind}"
    if (start := converter.needed_tensor) and not any(name.startswith(start) for name in _tensor_names(folder)):
        return "these names of tensors"
    if converter.has_own_tokenizer:
        return None
    if config.get("attention_bias") or config.get("mlp_bias"):
        return "biases"
    if config.get("head_dim") not in (None, config["hidden_size"] // config["num_attention_heads"]):
        return "this head_dim"
    can_split = tokenizer.has_pattern_that_ollama_knows or tokenizer.splits_almost_as_qwen2
    return None if tokenizer.is_byte_level and can_split else "this tokenizer"


def _tensor_names(folder: Path) -> Iterator[str]:
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "numpy") as weights:
            yield from weights.keys()


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of RoPE, or those of the layers with full attention if the layers differ."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return dict(rope.get("full_attention", rope))


def _old_gemma4_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the sizes of the layers with full attention, which transformers now saves in `per_layer_config`."""
    text = config.get("text_config") or config
    if not text.get("per_layer_config"):
        return {}
    layer = next(iter(text["per_layer_config"].values()))
    keys = {"global_head_dim": layer.get("head_dim", text["head_dim"])}
    keys["num_global_key_value_heads"] = layer.get("num_key_value_heads")
    return keys if text is config else {"text_config": {**text, **keys}}


def _old_rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `rope_parameters` as transformers 4 spelt them. Without these, Ollama takes a base of 10,000 or of 0."""
    if not config.get("rope_parameters"):
        return {}
    rope = _rope(config)
    keys = {"rope_theta": rope["rope_theta"]}
    if (kind := rope.get("rope_type", "default")) != "default":
        keys["rope_scaling"] = rope | {"type": kind}
    if config["model_type"] == "gemma3_text" and (local := config["rope_parameters"].get("sliding_attention")):
        keys["rope_local_base_freq"] = local["rope_theta"]
    return keys
