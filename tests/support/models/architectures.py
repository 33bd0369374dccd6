"""Tiny models of many architectures, each with a tokenizer of the kind that its published models have."""

import string

import tokenizers
import torch
import transformers

from tests.support.models.tiny import WORDS, tiny_tokenizer

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
_COMMON = SIZES | {"intermediate_size": 32}
_EMBEDDED = _COMMON | {"embedding_size": 8}
_DECODER = _COMMON | {"num_key_value_heads": 1}
_XLM = {"emb_dim": 16, "n_layers": 2, "n_heads": 2, "init_std": 0.3, "embed_init_std": 0.3, "pad_index": 0}

# For each model type: its kind of tokenizer, and its config.
ARCHITECTURES = {
    "albert": ("bert", _EMBEDDED),
    "bert": ("bert", _COMMON),
    "convbert": ("bert", _EMBEDDED | {"conv_kernel_size": 3}),
    "deberta": ("roberta", _COMMON),
    "deberta-v2": ("bert", _COMMON | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "distilbert": ("distilbert", {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32, "initializer_range": 0.3}),
    "electra": ("bert", _EMBEDDED),
    "eurobert": ("modernbert", _COMMON | {"mask_token_id": 4}),
    "fnet": ("bert", {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 32, "initializer_range": 0.3}),
    "gpt2": ("gpt2", SIZES),
    "llama": ("gpt2", _DECODER),
    "longformer": ("roberta", _COMMON | {"attention_window": [4, 8]}),
    "mobilebert": ("bert", _EMBEDDED | {"intra_bottleneck_size": 8, "normalization_type": "layer_norm"}),
    "modernbert": ("modernbert", _COMMON | {"local_attention": 4, "cls_token_id": 2, "sep_token_id": 3}),
    "mpnet": ("roberta", _COMMON),
    "nomic_bert": ("bert", _COMMON),
    "qwen2": ("gpt2", _DECODER),
    "roberta": ("roberta", _COMMON),
    "xlm": ("bert", _XLM),
    "xlm-roberta": ("xlm-roberta", _COMMON),
    "xlnet": ("xlnet", SIZES | {"d_inner": 32, "d_head": 8}),
}


def tokenizer_of_kind(kind):
    """Returns a tiny tokenizer of one of the kinds that `ARCHITECTURES` names."""
    if kind == "xlnet":
        special = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
        pieces = [*special, *(f"▁{word}" for word in WORDS), "▁", *string.ascii_lowercase]
        return transformers.XLNetTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    if kind not in ("gpt2", "modernbert"):
        return tiny_tokenizer(kind)
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    special = {"eos_token": "<|endoftext|>"} if kind == "gpt2" else special | {"mask_token": "[MASK]"}
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator([" ".join(WORDS)] * 2, 330, special_tokens=list(special.values()), show_progress=False)
    backend = tokenizers.Tokenizer.from_str(learner.to_str())
    if kind == "modernbert":
        around = [("[CLS]", 2), ("[SEP]", 3)]
        backend.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=around)
    # This class takes add_prefix_space and ignores it. GPT-2's kind has no padding token.
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def save_model(folder, model_type, head="", **overrides):
    """Saves a model with random weights, and with the head of `AutoModel<head>`."""
    kind, sizes = ARCHITECTURES[model_type]
    tokenizer = tokenizer_of_kind(kind)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **sizes | ids | overrides)
    torch.manual_seed(0)
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
