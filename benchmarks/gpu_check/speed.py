"""Measures a BERT-base shape in bf16 beside Hugging Face Trainer. A low speed is no failure; not learning is."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.gpu_check.device import announce_device
from benchmarks.gpu_check.experiments import BERT_BASE, TINY, write_experiment
from benchmarks.speed.contenders import Contender, Workload

LEAST_ACCURACY = 0.9


def main(folder: Path) -> None:
    device = announce_device()
    size = BERT_BASE if device == "cuda" else TINY
    print(f"{size}, in bf16.")
    work = Workload(write_experiment(folder, size, device), folder, {"train.precision": "bf16"})

    ours = work.podtrain()
    our_rate = _measure("podtrain", ours)
    accuracy = ours.folder().status().best.value
    print(f"  Its accuracy on held-out texts is {accuracy:.3f}.")
    peers = {"Trainer, tuned": "group_by_length", "Trainer": "random"}
    for name, sampling in peers.items():
        # On a GPU, transformers would fetch kernels from the hub, and fail offline.
        their_rate = _measure(name, work.peer("hugging_face", sampling, {"USE_HUB_KERNELS": "NO"}))
        print(f"  podtrain is {our_rate / their_rate:.2f} times as fast.")
    assert accuracy >= LEAST_ACCURACY, "podtrain did not learn labels that every fourth word gives away."


def _measure(name: str, contender: Contender) -> float:
    """Runs a contender alone, and prints its speed at once, so that a later failure does not lose it."""
    contender.runner.run_alone()
    rates = contender.rates()
    thirds = ", ".join(f"{rate:,.0f}" for rate in rates)
    print(f"{name}: {statistics.median(rates):,.0f} tokens/s, the median of the run's thirds ({thirds}).")
    return statistics.median(rates)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
