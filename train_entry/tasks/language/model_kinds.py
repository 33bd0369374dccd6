"""Refuses a model of the wrong kind, which transformers would load all the same."""

from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)

from train_entry.errors import InputError
from train_entry.models.config import TransformerModel
from train_entry.models.sources import ModelSource


def check_kind_of_model(model_keys: TransformerModel, source: ModelSource | None, needs_encoder: bool) -> None:
    """Refuses all but an encoder-decoder, or else all but a decoder. BART as a decoder would lose its encoder."""
    key = source.key if source else "model.config.model_type"
    hf_config = (source.read_json() if source else {}) | model_keys.config
    model_type = str(hf_config.get("model_type"))
    if model_keys.model_class or model_type not in CONFIG_MAPPING:
        return
    has_encoder = hf_config.get("is_encoder_decoder", model_type in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
    if has_encoder and not needs_encoder:
        raise InputError(f"{key}: a {model_type} model has an encoder and a decoder. Use task: seq2seq.")
    if needs_encoder and not has_encoder:
        raise InputError(
            f"{key}: a {model_type} model is no encoder-decoder, as T5 and BART are. "
            "For a decoder, use task: causal_lm."
        )
    if not needs_encoder and _attends_to_later_tokens(hf_config):
        raise InputError(
            f"{key}: this {model_type} model attends to later tokens too, so it would see each token that it is to "
            "predict. Choose a decoder, or use task: masked_lm."
        )


def _attends_to_later_tokens(hf_config: dict[str, Any]) -> bool:
    """Tells whether a model is bidirectional. As a decoder, its loss would fall without its learning to write."""
    if hf_config["model_type"] in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return not (hf_config.get("is_decoder") or hf_config.get("causal"))  # the second is XLM's name for it
    is_bidirectional = hf_config.get("use_bidirectional_attention") in (True, "all")
    return hf_config["model_type"] == "xlnet" or is_bidirectional or hf_config.get("is_causal") is False
