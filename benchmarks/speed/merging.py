"""Measures the time and the memory of `download --merge`, beside peft's `merge_and_unload` and `save_pretrained`."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from benchmarks.speed.contenders import fresh_output
from benchmarks.speed.report import Measured
from benchmarks.speed.turns import Runner, run_in_turn
from train_entry import Trainer

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHAT = [{"role": "user", "content": "Which tool is it?"}, {"role": "assistant", "content": "<lookup> is the one."}]


def wide_model(folder: Path) -> str:
    """Saves a Qwen3 of random weights in bf16 and in several files, with few layers and two large tables."""
    sizes = {"vocab_size": 49_152, "hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 8}
    config = transformers.Qwen3Config(**sizes, num_attention_heads=8, num_key_value_heads=4, eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="300MB")
    transformers.AutoTokenizer.from_pretrained(SMOL_LM).save_pretrained(folder)
    return str(folder)


@dataclass
class MergeWorkload:
    """A LoRA run of two steps on all linear layers, with an added token."""

    pretrained: str
    scratch: Path

    def __post_init__(self) -> None:
        self.run, data = fresh_output(self.scratch), self.scratch / "chat.jsonl"
        data.write_text(json.dumps({"messages": _CHAT}) + "\n")
        model = {"pretrained": self.pretrained, "lora": {}, "dtype": "bf16", "added_tokens": ["<lookup>"]}
        values = {"name": "merge", "task": "causal_lm", "output": str(self.run), "model": model}
        values |= {"data": {"train": str(data)}, "train": {"max_steps": 2, "batch_size": 1}, "optimizer": {"lr": 0.01}}
        with Trainer(values) as trainer:
            trainer.fit()
            self.model_bytes = 2 * sum(each.numel() for each in trainer.model.parameters() if not each.requires_grad)

    def measure(self, rounds: int) -> dict[str, Measured]:
        """Returns each contender's seconds, with its highest peak less that of a process that only has its imports."""
        target = self.scratch / "merged"
        download = ["download", self.run, target, "--merge"]
        contenders = {
            "podtrain": ("podtrain", download),
            "podtrain, `--step`": ("podtrain", [*download, "--step", "last"]),
            "peft": ("peft", [self.run / "model", target]),
        }
        results = {}
        for name, (side, arguments) in contenders.items():
            runners = []
            for _ in range(rounds):
                runners.append(self._finished(side, *arguments))
                shutil.rmtree(target)
            # The peak of one process is the command's only if it starts no other.
            assert all(len(runner.peaks) == 1 for runner in runners), f"{name} started another process."
            peak, idle = max(map(_peak, runners)), _peak(self._finished("idle"))
            memory = f"{(peak - idle) / 1e6:,.0f} MB over {idle / 1e6:,.0f} idle"
            share = f"{(peak - idle) / self.model_bytes:.2f} of the model's {self.model_bytes / 1e6:,.0f} MB"
            results[name] = Measured([runner.seconds for runner in runners], "s", quality=f"{memory}: {share}")
        return results

    def _finished(self, side: str, *arguments: object) -> Runner:
        runner = Runner(
            [sys.executable, "-m", "benchmarks.speed.peers.merge", side, self.scratch / "modules", *arguments]
        )
        run_in_turn([runner])
        return runner


def _peak(runner: Runner) -> int:
    return next(int(line.split()[1]) for _, line in runner.lines if line.startswith("peak "))
