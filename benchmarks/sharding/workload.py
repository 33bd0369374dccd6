"""A Llama with random weights, stored in 16 bits as published models are, and random text for it."""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

LENGTH, LEARNING_RATE = 256, 1e-5
LARGE = {"vocab_size": 32_000, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 24}
SMALL = {"vocab_size": 2000, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 12}
_HEAD_SIZE = 64


def write_workload(folder: Path, sizes: dict[str, int]) -> Path:
    """Returns the experiment's file. Each example has `LENGTH` tokens, so that neither loop pads."""
    words = ["<unk>", "<s>", "</s>", *(f"w{number}" for number in range(sizes["vocab_size"] - 3))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained(folder / "model")
    heads = sizes["hidden_size"] // _HEAD_SIZE
    config = transformers.LlamaConfig(num_attention_heads=heads, tie_word_embeddings=True, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    model.save_pretrained(folder / "model")
    print(f"weights: {model.num_parameters():,}")

    generator = random.Random(0)
    lines = (" ".join(generator.choices(words[3:], k=LENGTH - 1)) for _ in range(64))
    (folder / "train.txt").write_text("\n\n".join(lines))
    values = {
        "name": "sharding",
        "task": "causal_lm",
        "output": "run",
        "model": {"pretrained": "./model"},
        "data": {"train": "train.txt", "max_length": LENGTH},
        "train": {"max_steps": 1, "clip_norm": 1.0, "shard": "all"},
        "optimizer": {"type": "adamw", "lr": LEARNING_RATE},
        "logging": {"every_steps": 1},
    }
    (folder / "experiment.yaml").write_text(json.dumps(values))
    return folder / "experiment.yaml"
