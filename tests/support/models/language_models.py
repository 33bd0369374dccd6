"""Tiny language models with random weights and real tokenizers."""

from tests.support.models.tiny import WORDS

DECODERS = ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "mistral", "gpt2"]
ENCODER_DECODERS = ["t5", "bart"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_DECODER_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}
_SIZES = {
    "mistral": _DECODER_SIZES | {"sliding_window": 5},
    "gemma2": _DECODER_SIZES | {"sliding_window": 5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _DECODER_SIZES | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 256, "initializer_range": 0.2},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
    "bart": {"d_model": 16, "max_position_embeddings": 256, "init_std": 0.2, "decoder_start_token_id": 2}
    | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    },
}
_SIZES |= dict.fromkeys(("mbart", "marian", "m2m_100"), _SIZES["bart"]) | {"mt5": _SIZES["t5"]}
_SIZES |= dict.fromkeys(("phi3", "starcoder2"), _SIZES["mistral"])
_SIZES |= {
    "mixtral": _SIZES["mistral"] | {"num_local_experts": 3},
    "qwen2": _DECODER_SIZES | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3_moe": _DECODER_SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "granite": _DECODER_SIZES | {"logits_scaling": 0.5, "attention_multiplier": 0.3},
    "cohere": _DECODER_SIZES | {"logit_scale": 2.0},
    "opt": _DECODER_SIZES | {"ffn_dim": 32, "word_embed_proj_dim": 8},
    "lfm2": _DECODER_SIZES | {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": _DECODER_SIZES
    | {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8, "lm_head_multiplier": 0.5},
}
_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 32.0, "original_max_position_embeddings": 8}
_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 8}
_SIZES |= {
    "gpt_oss": _DECODER_SIZES | _ALTERNATING | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "olmo3": _DECODER_SIZES | _ALTERNATING,
    # Its queries are scaled up at each multiple of the original length.
    "ministral3": _DECODER_SIZES | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    # The last two layers take the keys and values of the first two. Full attention has wider heads, whose keys are
    # their values, and each layer has embeddings of its own and experts beside its MLP. So many
    # narrow norms would magnify the rounding errors with the usual epsilon.
    "gemma4_text": _DECODER_SIZES
    | {"num_hidden_layers": 4, "sliding_window": 5, "layer_types": _ALTERNATING["layer_types"] * 2}
    | {"num_kv_shared_layers": 2, "global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 512, "final_logit_softcapping": 3.0}
    | {"use_bidirectional_attention": "vision", "enable_moe_block": True, "top_k_experts": 2, "rms_norm_eps": 0.01}
    | _EXPERTS,
    "qwen3_5_text": _DECODER_SIZES
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}},
}
_OF_GEMMA4_ALONE = ("per_layer", "expert", "moe")
_SIZES["gemma4_unified_text"] = {
    key: value for key, value in _SIZES["gemma4_text"].items() if not any(part in key for part in _OF_GEMMA4_ALONE)
}
_SIZES["qwen3_5_moe_text"] = (
    _SIZES["qwen3_5_text"] | _EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 8}
)

_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
_QWEN_TOWER = _TOWER | {"out_hidden_size": 16, "num_position_embeddings": 4}
_MULTIMODAL = {
    "gemma3": ("gemma3_text", _TOWER | {"image_size": 32}),
    "gemma4": ("gemma4_text", _TOWER | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
    ),
    "mistral3": ("ministral3", _TOWER | {"image_size": 4, "head_dim": 4}),
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
}
"""The decoder and the vision tower of each model that also takes images."""


def byte_tokenizer(around="<s> $A", chat_template=CHAT_TEMPLATE):
    """Returns a byte-level BPE that knows `WORDS`, and puts the special tokens of `around` around a text."""
    import tokenizers
    import transformers

    special = ["<pad>", "<s>", "</s>", "<|start|>", "<|end|>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([" ".join([*WORDS, *WORDS]), "user\nassistant\nsystem"], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(around, special_tokens=[("<s>", 1), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def long_rope(original_length):
    """Returns the keys of a decoder's config that give it other rotary frequencies beyond that length."""
    original = {"original_max_position_embeddings": original_length}
    factors = {"factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 100.0} | original | factors
    return original | {"rope_parameters": rope, "num_attention_heads": 2}


def language_model(architecture, vocabulary_size=400, outer=None, **config):
    """Returns a model of a few layers with random weights. `config` overrides its sizes, or those of its decoder.

    `outer` has further keys for the config around a decoder's, in a model that also takes images.
    """
    import torch
    import transformers

    special = {"vocab_size": vocabulary_size, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    decoder, tower = _MULTIMODAL.get(architecture, (architecture, None))
    decoder = config.pop("model_type", decoder)
    hf_config = transformers.AutoConfig.for_model(decoder, **special | _SIZES.get(decoder, _DECODER_SIZES) | config)
    auto = transformers.AutoModelForSeq2SeqLM if hf_config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if tower:
        parts = {"text_config": hf_config, "vision_config": dict(tower)}
        shared = {name: getattr(hf_config, name) for name in ("tie_word_embeddings", "initializer_range")}
        hf_config = transformers.AutoConfig.for_model(architecture, **parts, **shared | (outer or {}))
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(hf_config)
    if decoder.startswith("gemma4"):  # it has no other scale on its scores
        for attention in (layer.self_attn for layer in model.get_decoder().layers):
            attention.q_norm.weight.detach().fill_(attention.head_dim**-0.5)
    return model


def tiny_language_model(folder, architecture="llama", tokenizer=None, **config):
    """Saves a `language_model` and its tokenizer. Returns the folder."""
    if tokenizer is None:
        around = {"t5": "$A </s>", "bart": "<s> $A </s>"}.get(architecture)
        tokenizer = byte_tokenizer(around, None) if around else byte_tokenizer()
    language_model(architecture, len(tokenizer), **config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
