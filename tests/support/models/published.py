"""Tiny models with random weights, each saved in the layout of a published checkpoint and with its chat template."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import transformers

from tests.support.models.bases import edit_json, edit_weights
from tests.support.models.chat_templates import tokenizer_for, trl_templates
from tests.support.models.language_models import language_model
from tests.train_entry.models.test_quantized import in_fp8_whole, in_mxfp4

_AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}
_TIED = {"tie_word_embeddings": True}
_NO_EXPERTS = {"enable_moe_block": False, "num_experts": None, "top_k_experts": None, "moe_intermediate_size": None}
_QWEN_ENDS = ("<|im_end|>", "<|endoftext|>")


def _with_draft_head(weights):
    """Qwen3.5 comes with a layer for multi-token prediction, which transformers does not load."""
    weights |= {"mtp.fc.weight": torch.ones(16, 32).bfloat16(), "mtp.norm.weight": torch.ones(16).bfloat16()}


def _with_unused_keys(weights):
    """The small Gemma 4 models come with key projections for the layers that take another's keys."""
    stem = "model.language_model.layers.{}.self_attn.k_proj.weight"
    weights[stem.format(2)] = weights[stem.format(0)].clone()


@dataclass(frozen=True)
class Layout:
    architecture: str
    template: str
    """Its name among TRL's copies."""
    ends: tuple[str, ...]
    """The tokenizer's end token, and then the others on which the model stops."""
    config: Mapping = field(default_factory=dict)
    edit: Callable = lambda weights: None
    quantization: Mapping | None = None
    spare_rows: int = 8


PUBLISHED = {
    "gemma-3-1b": Layout("gemma3_text", "gemma3", ("</s>", "<end_of_turn>"), spare_rows=-1),
    "gemma-3-4b": Layout("gemma3", "gemma3", ("</s>", "<end_of_turn>"), {"sliding_window": 64}),
    "gemma-4-e2b": Layout(
        "gemma4",
        "gemma4_v5",
        ("</s>", "<turn|>"),
        _NO_EXPERTS
        | {
            "attention_k_eq_v": False,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
            "outer": {"audio_config": _AUDIO},
        },
        _with_unused_keys,
        spare_rows=0,
    ),
    "gemma-4-12b": Layout("gemma4_unified", "gemma4_v10", ("</s>", "<turn|>"), {"num_kv_shared_layers": 0}),
    "gemma-4-26b-a4b": Layout(
        "gemma4", "gemma4_v10", ("</s>", "<turn|>"), {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    ),
    "qwen3.5-2b": Layout("qwen3_5", "qwen3_5_nothink", _QWEN_ENDS, _TIED | {"pad_token_id": None}, _with_draft_head),
    "qwen3.5-35b-a3b": Layout("qwen3_5_moe", "qwen3_5_think", _QWEN_ENDS, {"pad_token_id": None}, _with_draft_head),
    "gpt-oss-20b": Layout(
        "gpt_oss", "gptoss", ("<|return|>", "<|call|>"), {"hidden_size": 32}, quantization={"quant_method": "mxfp4"}
    ),
    "mistral-small-3.1": Layout(
        "mistral3", "mistral_nemo", ("</s>",), {"model_type": "mistral", "sliding_window": None, "pad_token_id": None}
    ),
    "ministral-3-3b": Layout(
        "mistral3",
        "mistral_medium_3_5",
        ("</s>",),
        _TIED,
        quantization={"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    ),
    "olmo-3-7b": Layout("olmo3", "olmo3_instruct", ("</s>", "<|im_end|>")),
}


def published_model(folder, name):
    """Saves the model as `folder/base`, in bf16 or as it is quantised, and unquantised as `folder/plain`."""
    layout, base, plain = PUBLISHED[name], folder / "base", folder / "plain"
    tokenizer = tokenizer_for(next(file for file in trl_templates() if file.stem == layout.template).read_text())
    tokenizer.add_special_tokens({"unk_token": "<|endoftext|>", "eos_token": layout.ends[0]})
    if layout.spare_rows < 0:
        tokenizer.add_special_tokens({"extra_special_tokens": ["<image_soft_token>"]})
    rows, ends = len(tokenizer) + layout.spare_rows, tokenizer.convert_tokens_to_ids(list(layout.ends))
    sizes = {"max_position_embeddings": 2048} | (
        {"vocab_size_per_layer_input": rows} if layout.architecture == "gemma4" else {}
    )
    model = language_model(
        layout.architecture, rows, **{"pad_token_id": tokenizer.pad_token_id} | sizes | layout.config
    )
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=20, eos_token_id=ends)
    model.bfloat16().save_pretrained(plain)
    tokenizer.save_pretrained(plain)
    if layout.spare_rows < 0:
        edit_json(plain / "tokenizer_config.json", extra_special_tokens={"image_token": "<image_soft_token>"})
    if model.config.get_text_config() is not model.config:
        (plain / "preprocessor_config.json").write_text("{}")
    shutil.copytree(plain, base)
    edit_weights(base, layout.edit)
    if layout.quantization:
        _quantize(base, plain, layout.quantization)
    return base, plain


def _quantize(base, plain, quantization):
    is_mxfp4, values = quantization["quant_method"] == "mxfp4", {}

    def replace(weights):
        for name, weight in list(weights.items()):
            if weight.ndim == 3 if is_mxfp4 else weight.ndim == 2 and "language_model.model.layers" in name:
                stored, values[name] = (in_mxfp4 if is_mxfp4 else in_fp8_whole)(name, weights.pop(name).float())
                weights |= stored

    edit_weights(base, replace)
    assert values
    edit_weights(plain, lambda weights: weights.update(values))
    edit_json(base / "config.json", quantization_config=quantization)
