"""The speed step's experiment: a BERT built from a config, and generated texts to classify."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import transformers

_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_LABELS = 4


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    vocabulary: int
    max_length: int
    examples: int
    batch_size: int
    steps: int
    lr: float


BERT_BASE = Size(
    layers=12, width=768, vocabulary=30_522, max_length=256, examples=6400, batch_size=64, steps=600, lr=5e-5
)
TINY = Size(layers=2, width=64, vocabulary=200, max_length=32, examples=160, batch_size=8, steps=150, lr=1e-3)


def write_experiment(folder: Path, size: Size, device: str) -> Path:
    """Writes an experiment with its tokenizer and data into `folder`, and returns the experiment's file."""
    words = [f"w{index}" for index in range(size.vocabulary - len(_SPECIAL_TOKENS))]
    vocabulary = {token: index for index, token in enumerate([*_SPECIAL_TOKENS, *words])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder / "tokenizer")
    _write_texts(folder / "train.csv", words, size.examples, size.max_length, seed=1)
    _write_texts(folder / "val.csv", words, size.examples // 10, size.max_length, seed=2)
    config = {
        "model_type": "bert",
        "num_hidden_layers": size.layers,
        "hidden_size": size.width,
        "num_attention_heads": size.width // 64,
        "intermediate_size": 4 * size.width,
    }
    values = {
        "name": "gpu-check",
        "task": "classification",
        "output": str(folder / "run"),
        "model": {"config": config, "tokenizer": str(folder / "tokenizer")},
        "data": {"train": str(folder / "train.csv"), "val": str(folder / "val.csv")},
        "train": {"max_steps": size.steps, "batch_size": size.batch_size, "clip_norm": 1.0, "device": device},
        "optimizer": {"type": "adamw", "lr": size.lr, "weight_decay": 0.01},
        "schedule": {"type": "linear", "warmup_fraction": 0.1},
        "validation": {"metric": "accuracy"},
    }
    file = folder / "experiment.yaml"
    file.write_text(json.dumps(values), encoding="utf-8")
    return file


def _write_texts(file: Path, words: list[str], count: int, max_length: int, seed: int) -> None:
    """Writes texts with log-normal lengths and Zipf's word frequencies. Every fourth word gives the label away."""
    generator = np.random.default_rng(seed)
    # Lengths are multiples of 8, so that a library which plans its kernels for each new shape meets few shapes.
    lengths = (generator.lognormal(np.log(max_length / 4), 0.6, count) / 8).round().astype(int) * 8
    frequencies = 1 / np.arange(1, len(words) - _LABELS + 1)
    lengths = lengths.clip(8, max_length) - 2  # the tokenizer adds [CLS] and [SEP]
    ids = _LABELS + generator.choice(len(frequencies), lengths.sum(), p=frequencies / frequencies.sum())
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(["text", "label"])
        for index, text in enumerate(np.split(ids, lengths.cumsum()[:-1])):
            text[::4] = label = index % _LABELS
            writer.writerow([" ".join(words[id_] for id_ in text), f"class-{label}"])
