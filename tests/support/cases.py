"""One small experiment for each task. Every promise test runs on all of them, so a new task is added here."""

import csv
import functools
import json
import random

from tests.support.models.language_models import tiny_language_model
from tests.support.models.tiny import WORDS
from tests.support.shared import CHECKOUT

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


def regression(folder, model, val):
    data = tables(folder, val) | {"text_pair": "label", "targets": ["size", "reds"]}
    return {"task": "regression", "model": {"pretrained": str(model), "dropout": 0.1}, "data": data}


def write_label_lists(path, count, seed):
    """A row's labels are the animals that it names, of which it may have none."""
    with path.open("w") as file:
        for words in sentences(count, seed):
            labels = [animal for animal in ("cat", "dog", "bird") if animal in words]
            print(json.dumps({"text": " ".join(words), "label": labels}), file=file)
    return str(path)


def multi_label(folder, model, val):
    data = {
        "train": write_label_lists(folder / "train.jsonl", TRAIN_EXAMPLES, 1),
        "val": write_label_lists(folder / "val.jsonl", val, 5),
        "multi_label": True,
    }
    keys = {"pretrained": str(model), "dropout": 0.1, "class_weights": "balanced"}
    return {"task": "classification", "model": keys, "data": data}


def multi_label_probe(folder, model, val):
    data = multi_label(folder, model, val)["data"] | {"text": "text", "text_pair": "text", "targets": "label"}
    return {"task": "probe", "model": {"language_model": str(model), "dropout": 0.1}, "data": data}


def write_conll(path, count, seed):
    tags = {"ada": "B-person", "alan": "I-person", "paris": "B-place", "london": "B-place"}
    blocks = [
        ["ada", "alan", "paris", "xyzzy"][: 2 + index % 3] + words for index, words in enumerate(sentences(count, seed))
    ]
    path.write_text("".join("".join(f"{word}\t{tags.get(word, 'O')}\n" for word in block) + "\n" for block in blocks))
    return str(path)


def tagging(folder, model, val):
    data = {
        "train": write_conll(folder / "train.conll", TRAIN_EXAMPLES, 1),
        "val": write_conll(folder / "val.conll", val, 2),
    }
    keys = {"pretrained": str(model), "dropout": 0.1, "pooling": "attention"}
    return {"task": "tagging", "model": keys, "data": data | {"max_length": 16}}


def distillation(folder, model, val):
    import torch
    import transformers

    torch.manual_seed(1)
    labels = dict(enumerate(["dog", "cat", "bird"]))
    transformers.AutoModelForSequenceClassification.from_pretrained(model, id2label=labels).save_pretrained(
        folder / "teacher"
    )
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder / "teacher")
    return classification(folder, model, val) | {"distill": {"teacher": str(folder / "teacher")}}


def masked_lm(folder, model, val):
    """Some lines are so short that a slice has no masked token."""
    for name, count, seed in (("train", TRAIN_EXAMPLES, 1), ("val", val, 2)):
        lines = [
            words[:1] if name == "train" and n % 2 else words * 3 for n, words in enumerate(sentences(count, seed))
        ]
        (folder / f"{name}.txt").write_text("".join(" ".join(words) + "\n" for words in lines))
    data = {"train": str(folder / "train.txt"), "val": str(folder / "val.txt")}
    return {"task": "masked_lm", "model": {"pretrained": str(model), "dropout": 0.1}, "data": data}


def write_signs(path, count, seed):
    with path.open("w") as file:
        for words in sentences(count, seed, longest=5):
            pose = [[100 + WORDS.index(word), step, len(word) * step, 7] for word in words for step in range(2)]
            print(json.dumps({"text": " ".join(words), "gloss": " ".join(words).upper(), "pose": pose}), file=file)
    return str(path)


def text_to_pose(folder, model, val, **weights):
    keys = {"hidden_size": 16, "layers": 1, "heads": 2, "beam_size": 2, "loss_weights": weights}
    keys["pose_penalties"] = {"continuity": 0.1, "variance": 0.1, "rotation": 0.1}
    data = {
        "train": write_signs(folder / "train.jsonl", TRAIN_EXAMPLES, 1),
        "val": write_signs(folder / "val.jsonl", val, 2),
    }
    return {"task": "text_to_pose", "model": keys, "data": data}


def write_chats(path, count, seed):
    """Every third chat has two answers."""
    with path.open("w") as file:
        for index, words in enumerate(sentences(count, seed)):
            texts = [words, words[::-1], ["not"], words[:1]][: 2 if index % 3 else 4]
            turns = zip(["user", "assistant"] * 2, map(" ".join, texts), strict=False)
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file)
    return str(path)


def causal_lm(folder, model, val, architecture="llama", **keys):
    pretrained = str(tiny_language_model(folder / "decoder", architecture))
    data = {
        "train": write_chats(folder / "train.jsonl", TRAIN_EXAMPLES, 1),
        "val": write_chats(folder / "val.jsonl", val, 2),
    }
    keys = {"pretrained": pretrained, "dropout": 0.1, "generation": {"max_new_tokens": 4}} | keys
    return {"task": "causal_lm", "model": keys, "data": data}


def seq2seq(folder, model, val, architecture="t5", **keys):
    pretrained = str(tiny_language_model(folder / "encoder-decoder", architecture))
    keys = {"pretrained": pretrained, "label_smoothing": 0.1, "generation": {"max_new_tokens": 4}} | keys
    return {"task": "seq2seq", "model": keys, "data": tables(folder, val) | {"source": "label", "target": "text"}}


def with_lora(plain, **keys):
    def values(folder, model, val):
        found = plain(folder, model, val)
        found["model"] |= {"lora": {"rank": 2, "dropout": 0.1}} | keys
        return found

    return values


def with_muon(plain):
    def values(folder, model, val):
        return plain(folder, model, val) | {"optimizer": {"type": "muon", "lr": 0.01, "weight_decay": 0.01}}

    return values


def mixture(plain, write, suffix):
    """Two sources, of which the smaller has the higher weight, and so repeats within an epoch."""

    def values(folder, model, val):
        def source(name, count, val_count, seed):
            files = {"train": (count, seed), "val": (val_count, seed + 1)}
            return {key: write(folder / f"{name}-{key}.{suffix}", *sizes) for key, sizes in files.items()}

        large, small = source("large", TRAIN_EXAMPLES - 5, val - val // 2, 1), source("small", 5, val // 2, 3)
        return plain(folder, model, val) | {"data": {"sources": {"large": large, "small": small | {"weight": 2}}}}

    return values


def own_task(folder, model, val):
    data = {"limit": TRAIN_EXAMPLES + val, "val_fraction": val / (TRAIN_EXAMPLES + val)}
    return {
        "task": "digits:Digits",
        "model": {"channels": 2},
        "data": data,
        "cluster": {"code": str(CHECKOUT / "examples/digits")},
    }


CASES = {
    "own_task": own_task,
    "text_to_pose": text_to_pose,
    "text_to_gloss_only": functools.partial(text_to_pose, generation=0),
    "text_to_pose_only": functools.partial(text_to_pose, translation=0),
    "masked_lm": masked_lm,
    "probe": probe,
    "classification": classification,
    "regression": regression,
    "multi_label": multi_label,
    "multi_label_probe": multi_label_probe,
    "tagging": tagging,
    "distillation": distillation,
    "causal_lm": causal_lm,
    "seq2seq": seq2seq,
    "causal_lm_with_lora": with_lora(causal_lm, added_tokens=["london"]),
    "causal_lm_with_lora_in_bf16": with_lora(functools.partial(causal_lm, architecture="gpt2"), dtype="bf16"),
    "causal_lm_with_qlora": with_lora(causal_lm, dtype="nf4", added_tokens=["london"]),
    "seq2seq_with_qlora": with_lora(seq2seq, dtype="nf4"),
    "classification_with_qlora": with_lora(classification, dtype="nf4"),
    "seq2seq_with_lora": with_lora(functools.partial(seq2seq, architecture="bart")),
    "classification_with_lora": with_lora(classification),
    "regression_with_lora": with_lora(regression),
    "tagging_with_lora": with_lora(tagging),
    "masked_lm_with_lora": with_lora(masked_lm),
    "classification_mixture": mixture(classification, write_table, "csv"),
    "causal_lm_mixture": mixture(causal_lm, write_chats, "jsonl"),
    "classification_with_muon": with_muon(classification),
    "causal_lm_with_lora_and_muon": with_muon(with_lora(causal_lm, added_tokens=["london"])),
}


SHARDABLE = [name for name in CASES if not name.endswith(("qlora", "muon"))]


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
