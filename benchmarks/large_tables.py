"""Encoding, starting, validating and predicting at 100,000 and 1,000,000 rows, for classification and tagging.

Usage: python benchmarks/large_tables.py TEXT_FILE [TASK...]

Rows are runs of 5 to 35 words from the text. Every measurement is one new process tree with an empty `PODTRAIN_CACHE`.
"""

import contextlib
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

TOKENIZER = "google/bert_uncased_L-2_H-128_A-2"
SIZES = [int(size) for size in os.environ.get("SIZES", "100000 1000000").split()]
MAX_LENGTH = 128
TAGS = ["O", "B-name", "I-name"]
STARTS = 3


def generate(task: str, words: list[str], rows: int, folder: Path) -> Path:
    """Writes the data, as CSV or as JSON Lines, which `datasets` reads too. Returns the experiment file."""
    generator, file = random.Random(0), folder / ("train.csv" if task == "classification" else "train.jsonl")
    with file.open("w", newline="") as output:
        table = csv.writer(output)
        if task == "classification":
            table.writerow(["text", "label"])
        for _ in range(rows):
            start = generator.randrange(len(words) - 35)
            row = words[start : start + generator.randint(5, 35)]
            if task == "classification":
                table.writerow([" ".join(row), len(row) % 5])
            else:
                tags = [TAGS[word.istitle() * (1 + len(word) % 2)] for word in row]
                output.write(json.dumps({"tokens": row, "tags": tags}) + "\n")
    config = {"model_type": "bert", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    values = {
        "name": "large",
        "task": task,
        "model": {"tokenizer": TOKENIZER, "config": config | {"intermediate_size": 64}},
        "data": {"train": str(file), "max_length": MAX_LENGTH, "cache": str(folder / "cache")},
        "train": {"max_steps": 20, "batch_size": 64},
        "logging": {"every_steps": 1},
    }
    (folder / "experiment.yaml").write_text(json.dumps(values))
    return folder / "experiment.yaml"


def measured(*command: object) -> dict[str, float]:
    """Runs a command. Returns its seconds, those to its first step, and the peak private MB of its largest process."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as stdout:
        started, peak, results, said = time.monotonic(), [0], {}, []
        child = subprocess.Popen(
            [sys.executable, *map(str, command)],
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PODTRAIN_CACHE": cache, "HF_DATASETS_CACHE": cache},
        )

        def watch() -> None:
            while child.poll() is None:
                with contextlib.suppress(psutil.Error):
                    parent = psutil.Process(child.pid)
                    memory = [each.memory_info() for each in (parent, *parent.children(recursive=True))]
                    peak[0] = max(peak[0], *(each.rss - each.shared for each in memory))
                time.sleep(0.1)

        threading.Thread(target=watch, daemon=True).start()
        for line in child.stderr:
            said.append(line)
            if line.startswith("step "):
                results.setdefault("seconds to the first step", round(time.monotonic() - started, 1))
            if line.startswith("encoded in "):
                results["seconds of encoding"] = float(line.split()[-1])
        if child.wait():
            raise SystemExit("".join(said))
    return results | {"seconds": round(time.monotonic() - started, 1), "private MB": round(peak[0] / 1e6)}


def encode_with_podtrain(file: str) -> float:
    """Times hashing, checking, tokenizing, storing and mapping. Imports and the model are left out, as for the peer."""
    from train_entry import load_experiment
    from train_entry.context import Context
    from train_entry.gc_settings import collect_garbage_rarely
    from train_entry.storage import Location
    from train_entry.tasks.base import encode_split
    from train_entry.tasks.registry import task_of

    collect_garbage_rarely()
    task = task_of(load_experiment(file))
    task.context = Context(cache_folder=Location(os.environ["PODTRAIN_CACHE"]) / "shards")
    task.prepare_preview()
    started = time.perf_counter()
    splits = task.splits()
    task.setup(splits)
    task.lengths(encode_split(task, splits.train, training=True))
    return time.perf_counter() - started


def encode_with_datasets(file: str, processes: str) -> float:
    """Times `load_dataset` and a batched `map`, as the scripts of transformers' examples call them."""
    import datasets
    import transformers

    from train_entry.gc_settings import collect_garbage_rarely

    collect_garbage_rarely()
    datasets.disable_progress_bars()
    values, tokenizer = json.loads(Path(file).read_text()), transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    options = {"truncation": True, "max_length": MAX_LENGTH, "return_attention_mask": False}
    options["return_token_type_ids"] = False
    tag_ids = {tag: index for index, tag in enumerate(TAGS)}

    def texts(batch):
        return tokenizer(batch["text"], **options)

    def sentences(batch):
        encoded, labels = tokenizer(batch["tokens"], is_split_into_words=True, **options), []
        for index, tags in enumerate(batch["tags"]):
            words = encoded.word_ids(index)
            pairs = zip(words, [None, *words], strict=False)
            labels.append([-100 if word in (None, before) else tag_ids[tags[word]] for word, before in pairs])
        return dict(encoded) | {"labels": labels}

    kind, encode = ("csv", texts) if values["task"] == "classification" else ("json", sentences)
    started = time.perf_counter()
    rows = datasets.load_dataset(kind, data_files=values["data"]["train"], split="train")
    inputs = [name for name in rows.column_names if name != "label"]
    rows.map(encode, batched=True, remove_columns=inputs, num_proc=int(processes) if processes != "1" else None)
    return time.perf_counter() - started


def benchmark(task: str, words: list[str], rows: int, folder: Path) -> None:
    file, podtrain = generate(task, words, rows, folder), ("-m", "launcher")

    def report(what: str, *command: object) -> None:
        print(f"{task}, {rows:,} rows, {what}:", measured(*command), flush=True)

    report("encoding", __file__, "encode_with_podtrain", file)
    for processes in (1, len(os.sched_getaffinity(0))):
        report(f"datasets with num_proc={processes}", __file__, "encode_with_datasets", file, processes)
    report("first start", *podtrain, "run", file, "--set", f"output={folder / 'run'}")
    for number in range(STARTS):
        report("second start", *podtrain, "run", file, "--set", f"output={folder / f'again-{number}'}")
    report("validate --data", *podtrain, "validate", file, "--data")
    report("predict", *podtrain, "predict", folder / "run", "--data", next(folder.glob("train.*")))


if __name__ == "__main__":
    if sys.argv[1].startswith("encode_with_"):
        print(f"encoded in {globals()[sys.argv[1]](*sys.argv[2:]):.1f}", file=sys.stderr)
    else:
        os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_DATASETS_OFFLINE="1")
        for name in sys.argv[2:] or ("classification", "tagging"):
            for size in SIZES:
                with tempfile.TemporaryDirectory() as scratch:
                    benchmark(name, Path(sys.argv[1]).read_text().split(), size, Path(scratch))
