"""One small experiment for each task. Every promise test runs on all of them, so a new task is added here."""

import csv
import random

from tests.support.tiny import WORDS

TRAIN_EXAMPLES = 22
VAL_EXAMPLES = 7


def sentences(count, seed, longest=14):
    generator = random.Random(seed)
    return [generator.choices(WORDS, k=generator.randint(1, longest)) for _ in range(count)]


def write_table(path, count, seed):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label", "size", "reds"])
        for index, words in enumerate(sentences(count, seed)):
            label = ["cat", "dog", "bird"][index % 3]
            writer.writerow([" ".join([label, *words]), label, len(words) / 10, words.count("red") + index % 2])
    return str(path)


def tables(folder, val):
    return {
        "train": write_table(folder / "train.csv", TRAIN_EXAMPLES, 1),
        "val": write_table(folder / "val.csv", val, 2),
    }


def probe(folder, model, val):
    return {
        "task": "probe",
        "model": {"type": "double_linear", "dim_hidden": 8, "language_model": str(model), "dropout": 0.1},
        "data": tables(folder, val) | {"text": "text", "targets": ["size", "reds"]},
    }


def classification(folder, model, val):
    return {"task": "classification", "model": {"pretrained": str(model), "dropout": 0.1}, "data": tables(folder, val)}


CASES = {"probe": probe, "classification": classification}


def case(name, folder, model, val=VAL_EXAMPLES):
    """Three epochs of three steps, the last of each short, with dropout on."""
    return {
        "name": "tiny",
        "seed": 3,
        "output": str(folder / "run"),
        "train": {"epochs": 3, "batch_size": 8, "clip_norm": 1.0},
        "optimizer": {"type": "adamw", "lr": 0.01, "weight_decay": 0.01},
        "schedule": {"type": "linear", "warmup_steps": 2},
    } | CASES[name](folder, model, val)
