"""Memory, start-up and resume on generated corpora; planning for 512 ranks; and the rate of `preprocess`.

Usage: python benchmarks/large_corpus.py TEXT_FILE
"""

import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from train_entry.config.loop import Train
from train_entry.data.token_files.pairs import TokenFile, TokenNotes, TokenWriter
from train_entry.storage import Location

TOKENIZER = "google/bert_uncased_L-2_H-128_A-2"


def watched(*arguments: object) -> dict[str, float]:
    """Runs a part of this script in a new process, and adds that one's peak private memory to its results."""
    command = [sys.executable, __file__, *map(str, arguments), str(time.time())]
    child, peak = subprocess.Popen(command, stdout=subprocess.PIPE), [0]

    def watch() -> None:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            try:
                memory = process.memory_info()
            except psutil.Error:
                return
            peak[0] = max(peak[0], memory.rss - memory.shared)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    return json.loads(child.communicate()[0]) | {"private MB": round(peak[0] / 1e6)}


def generate(prefix: Path, tokens: int) -> None:
    import transformers

    from train_entry.models.text.splitting import vocabulary_digest

    generator, writer = np.random.default_rng(0), TokenWriter(prefix.parent, 30_522)
    while writer.tokens < tokens:
        lengths = generator.integers(16, 241, 50_000)
        writer.add(generator.integers(1000, 30_000, lengths.sum(), dtype=np.uint16), lengths)
    vocabulary = vocabulary_digest(transformers.AutoTokenizer.from_pretrained(TOKENIZER))
    writer.commit(Location(str(prefix)), TokenNotes(vocabulary=vocabulary, documents=0, sequences=0, tokens=0))


def first_step(prefix: str, leave_at: str, started: str) -> dict[str, float]:
    """Starts or resumes, does one step, and leaves a checkpoint that stands at step `leave_at`."""
    from train_entry import Trainer, load_experiment

    config = {"model_type": "bert", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    values = {"name": "large", "task": "masked_lm", "output": f"{prefix}-run", "data": {"train": prefix}}
    values |= {
        "model": {"tokenizer": TOKENIZER, "config": config},
        "train": {"max_steps": 2_000_000, "max_tokens": 2048},
    }
    trainer = Trainer(load_experiment(values))
    progress = trainer._loop.state.progress  # the API has no way to jump a million steps
    step = progress.step
    trainer._loop.train_step()
    seconds = time.time() - float(started)
    progress.step = int(leave_at)
    trainer.close()
    return {"from step": step, "seconds from process start to the end of a step": round(seconds, 1)}


def preprocess_rate(text: str, prefix: str, started: str) -> dict[str, float]:
    from train_entry.commands.preprocess import Request, preprocess
    from train_entry.models import building  # noqa: F401  (imports are not what is timed)
    from train_entry.models.text import splitting  # noqa: F401  (imports are not what is timed)

    begun = time.perf_counter()
    notes = preprocess(Request(inputs=[text], output=prefix, tokenizer=TOKENIZER))
    tokens = notes.tokens - 2 * notes.sequences
    return {"tokens": tokens, "tokens a second": round(tokens / (time.perf_counter() - begun))}


def tokenizer_rate(text: str, started: str) -> dict[str, float]:
    import transformers

    backend = transformers.AutoTokenizer.from_pretrained(TOKENIZER).backend_tokenizer
    lines = [line.strip() for line in Path(text).read_text().splitlines() if line.strip()]
    begun = time.perf_counter()
    lots = (
        backend.encode_batch_fast(lines[at : at + 2000], add_special_tokens=False) for at in range(0, len(lines), 2000)
    )
    tokens = sum(len(encoding) for lot in lots for encoding in lot)
    return {"tokens": tokens, "tokens a second": round(tokens / (time.perf_counter() - begun))}


def planning(prefix: Path) -> dict[str, float]:
    from train_entry.data.plan import BatchPlan

    lengths = TokenFile(Location(str(prefix))).lengths
    plan, begun = BatchPlan(Train(max_tokens=512 * 8192), 0, len(lengths), lengths), time.perf_counter()
    plan.batch(0)
    epoch, begun = time.perf_counter() - begun, time.perf_counter()
    for step in range(100):
        plan.micro_batches(step, 512, range(7, 512, 512))
    return {"seconds an epoch": round(epoch, 2), "ms a step and rank": round((time.perf_counter() - begun) * 10, 2)}


def main(text: Path, folder: Path) -> None:
    for tokens in (10**8, 10**9):
        generate(prefix := folder / str(tokens), tokens)
        for leave_at in (1, 1_000_000, 1_000_001) if tokens == 10**9 else (1,):
            print(f"{tokens:,} tokens:", watched("first_step", prefix, leave_at), flush=True)
    print("512 ranks:", planning(prefix), flush=True)
    for copies in (10, 50):
        (folder / "text").write_text(text.read_text() * copies)
        print(
            f"preprocess, {copies} copies:",
            watched("preprocess_rate", folder / "text", folder / f"out{copies}"),
            flush=True,
        )
    print("the tokenizer alone, 50 copies:", watched("tokenizer_rate", folder / "text"))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(sys.argv[1]), Path(scratch))
