"""Experiments whose models are just wide enough, and whose texts long enough, for their activations to count."""

import json
import random

from tests.support.models.language_models import byte_tokenizer
from tests.support.models.tiny import WORDS

SHAPE = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 512}
SIZES = SHAPE | {"intermediate_size": 224, "max_position_embeddings": 256}
DECODER = SIZES | {"num_key_value_heads": 1}
DELTA_RULE = {f"linear_{key}": 32 for key in ("key_head_dim", "value_head_dim")}
DELTA_RULE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
STACKS = {"d_model": 64, "vocab_size": 512, "decoder_start_token_id": 0}
BART = {"layers": 2, "attention_heads": 2, "ffn_dim": 256}
MODELS = {
    "llama": ("causal_lm", DECODER),
    "bert": ("classification", SIZES),
    "t5": ("seq2seq", STACKS | {"d_kv": 32, "d_ff": 256, "num_layers": 2, "num_heads": 2}),
    "mixtral": ("causal_lm", DECODER | {"num_local_experts": 4}),
    "qwen3_moe": ("causal_lm", DECODER | {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 32}),
    "qwen3": ("causal_lm", DECODER | {"head_dim": 32}),
    "gemma3_text": ("causal_lm", DECODER | {"head_dim": 32, "sliding_window": 64}),
    "gpt_oss": ("causal_lm", DECODER | {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_5_text": ("causal_lm", DECODER | {"head_dim": 32, "num_hidden_layers": 4} | DELTA_RULE),
    "gemma2": ("causal_lm", DECODER | {"head_dim": 32}),
    "gpt2": ("causal_lm", SHAPE),
    "opt": ("causal_lm", SHAPE | {"ffn_dim": 256, "word_embed_proj_dim": 64}),
    "roberta": ("masked_lm", SIZES),
    "albert": ("classification", SIZES | {"embedding_size": 32}),
    "deberta-v2": ("classification", SIZES),
    "modernbert": ("classification", SIZES),
    "bart": ("seq2seq", STACKS | {f"{side}_{key}": BART[key] for side in ("encoder", "decoder") for key in BART}),
}
CLASSES = {"causal_lm": "AutoModelForCausalLM", "seq2seq": "AutoModelForSeq2SeqLM"}
CLASSES |= {"classification": "AutoModel", "masked_lm": "AutoModelForMaskedLM"}


def sized_experiment(folder, name, rows=6):
    """Returns the values of an experiment with one step, in which the lengths differ much."""
    import transformers

    task, sizes = MODELS[name]
    generator, file = random.Random(0), folder / "rows.jsonl"
    texts = [" ".join(generator.choices(WORDS, k=(120, 90, 60, 40, 30, 10)[row % 6])) for row in range(rows)]
    cells = [{"text": text, "label": "ab"[number % 2], "short": text[:99]} for number, text in enumerate(texts)]
    file.write_text("".join(json.dumps(row) + "\n" for row in cells))
    config = transformers.AutoConfig.for_model(name, pad_token_id=0, bos_token_id=1, eos_token_id=2, **sizes)
    getattr(transformers, CLASSES[task]).from_config(config).save_pretrained(folder / "model")
    tokenizer = byte_tokenizer("<s> $A </s>")
    tokenizer.mask_token = "<|end|>"
    tokenizer.save_pretrained(folder / "model")
    columns = {"source": "text", "target": "short"} if task == "seq2seq" else {}
    values = {"name": "a", "task": task, "output": str(folder / "run"), "model": {"pretrained": str(folder / "model")}}
    return values | {
        "data": {"train": str(file), "max_length": 200} | columns,
        "train": {"batch_size": rows, "epochs": 1},
    }
