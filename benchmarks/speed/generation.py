"""GSM8K's questions, set up so that podtrain and its peers generate the same number of tokens for each."""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.speed.contenders import Contender, fresh_output
from benchmarks.speed.report import Measured
from benchmarks.speed.turns import Runner, run_in_turn
from train_entry.supervision.torchrun import ALLOCATOR

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORKED_EXAMPLES = 3


class GenerationWorkload:
    """Greedy answers to the first `prompts` validation questions or, with `samples`, so many samples for each.

    The samples' prompts begin with a system prompt of worked examples. No contender may choose the end token.
    """

    def __init__(self, gsm8k: Path, scratch: Path, prompts: int, new_tokens: int, samples: int = 0) -> None:
        self._scratch, self._samples = scratch, samples
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL_LM)
        chats = [chat[:1] for chat in _chats(gsm8k / "val.jsonl")[:prompts]]
        keys: dict[str, Any] = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
        if samples:
            worked = [turn["content"] for chat in _chats(gsm8k / "train.jsonl")[:_WORKED_EXAMPLES] for turn in chat]
            system = {"role": "system", "content": "\n\n".join(["Answer as in these examples.", *worked])}
            chats = [[system, *chat] for chat in chats for _ in range(samples)]
            keys |= {"do_sample": True, "temperature": 1.0, "top_k": 50}
        ids = self._tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        print(f"{len(ids)} prompts have {sum(map(len, ids)):,} tokens.", file=sys.stderr, flush=True)
        self._tokens = len(ids) * new_tokens

        self._given, self._experiment = (fresh_output(scratch).with_suffix(each) for each in (".json", ".yaml"))
        self._given.write_text(json.dumps({"model": SMOL_LM, "prompts": ids, "keys": keys}))
        self._data = self._given.with_suffix(".jsonl")
        self._data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
        values = {"name": "generate", "task": "causal_lm", "model": {"pretrained": SMOL_LM, "generation": keys}}
        data = {"train": str(gsm8k / "train.jsonl")}
        self._experiment.write_text(json.dumps(values | {"data": data, "train": {"precision": "fp32"}}))

    def podtrain(self, environment: Mapping[str, str] | None = None) -> Contender:
        # A script's own folder stays off its path, so that `environment` may name another checkout.
        script, output = Path(__file__).with_name("peers") / "own_generation.py", fresh_output(self._scratch)
        command = [sys.executable, "-P", script, self._experiment, SMOL_LM, self._data, output]
        return Contender(Runner(command, ALLOCATOR | dict(environment or {})), output, is_podtrain=True)

    def peers(self) -> dict[str, Contender]:
        if self._samples:
            return {"`generate`": self._peer("generation", "generate", 4 * self._samples)}
        peers = {
            "`generate`": self._peer("generation", "generate", 32),
            "`generate`, static cache": self._peer("generation", "static", 32),
            # On a CPU, its attention multiplies all the queries of a step with all the keys.
            "continuous batching": self._peer("generation", "continuous", 32 if torch.cuda.is_available() else 16),
        }
        server, gguf = shutil.which("llama-server"), os.environ.get("PODTRAIN_BENCH_GGUF")
        if server and gguf:
            return peers | {"llama.cpp": self._peer("llama_cpp", server, gguf, torch.get_num_threads())}
        print("llama.cpp is left out: it needs llama-server on PATH, and PODTRAIN_BENCH_GGUF.", file=sys.stderr)
        return peers

    def measure(self, rounds: list[dict[str, Contender]]) -> dict[str, Measured]:
        """Times each contender from its loaded model to its last token. The first one's texts are the reference."""
        for contenders in rounds:
            run_in_turn([each.runner for each in contenders.values()])
        reference, results = self._texts(next(iter(rounds[0].values()))), {}
        for name, first in rounds[0].items():
            spans = [each[name].runner.times_of("start$|done$") for each in rounds]
            texts = self._texts(first)
            same = sum(map(str.startswith, reference, texts))
            quality = f"{len(set(texts))} different texts" if self._samples else f"{same} of {len(texts)} texts agree"
            rates = [self._tokens / (done - start) for start, done in spans]
            results[name] = Measured(rates, "tokens/s", first.runner, quality)
        return results

    def _peer(self, module: str, *arguments: object) -> Contender:
        output = fresh_output(self._scratch)
        command = [sys.executable, "-m", f"benchmarks.speed.peers.{module}", self._given, output, *arguments]
        return Contender(Runner(command, ALLOCATOR), output, is_podtrain=False)

    def _texts(self, contender: Contender) -> list[str]:
        """Continuous batching cannot suppress the end token, and goes on after it. So its text counts up to there."""
        found, end = json.loads(contender.output.read_text()), self._tokenizer.eos_token
        if not contender.is_podtrain and (count := sum(map(len, found))) != self._tokens:
            raise RuntimeError(f"{contender.runner.command} generated {count} tokens, and not {self._tokens}.")
        texts = found if contender.is_podtrain else self._tokenizer.batch_decode(found)
        return [text.partition(end)[0].strip() for text in texts]


def _chats(file: Path) -> list[list[dict[str, str]]]:
    return [json.loads(line)["messages"] for line in file.read_text(encoding="utf-8").splitlines()]
