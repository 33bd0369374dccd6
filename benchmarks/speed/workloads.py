"""The workloads, and the peers that podtrain is compared with on each."""

import contextlib
import json
import socket
import statistics
import sys
import threading
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.speed.contenders import STEP, Contender, Workload, fresh_output, podtrain
from benchmarks.speed.first_step import TINY_BERT, script_for, tiny_experiment
from benchmarks.speed.generation import GenerationWorkload
from benchmarks.speed.language_models import GROUPED, IN_ORDER, LanguageWorkload
from benchmarks.speed.merging import SMOL_LM, MergeWorkload, wide_model
from benchmarks.speed.prediction import PredictionWorkload, time_predictions
from benchmarks.speed.report import Measured, Report
from benchmarks.speed.turns import Runner, run_in_turn
from train_entry import Trainer, load_experiment
from train_entry.supervision.torchrun import ALLOCATOR

BF16 = "-bf16"
_OURS, _TUNED = "podtrain", "Trainer, tuned"


@dataclass
class Bench:
    experiments: Path
    scratch: Path
    overrides: dict[str, Any]
    rounds: int
    rows: int
    """How many rows `predict` classifies, and the most that generate."""
    new_tokens: int
    scores: bool
    """Whether the trained models' quality is measured."""
    report: Report = field(default_factory=Report)

    def in_bf16(self) -> "Bench":
        """Returns a bench that trains in bf16, and adds to the same report."""
        overrides = self.overrides | {"train.precision": "bf16"}
        return replace(self, overrides=overrides, report=replace(self.report, suffix=BF16))

    def wnut_ner(self) -> None:
        work, port = self.workload("wnut-ner"), _free_port()
        ours = work.podtrain({"checkpoint.every_steps": 100, "logging.prometheus_port": port})
        bare = work.peer("plain_loop", "bare")
        with _scraping(port):
            results = self._train("wnut-ner", work, {_OURS: ours, _TUNED: _tuned_trainer(work), "bare loop": bare})
        self.report.add("wnut-ner", results, (_OURS, _TUNED), (_OURS, "bare loop"))

    def wikitext_mlm(self) -> None:
        self._against_trainer("wikitext-mlm", self.workload("wikitext-mlm"))

    def banking77_classify(self) -> None:
        self._against_trainer("banking77-classify", self.workload("banking77-classify"))

    def gsm8k_lora(self) -> None:
        self._against_trl("gsm8k-lora", self.language_workload("gsm8k-lora"))

    def gsm8k_qlora(self) -> None:
        self._against_trl("gsm8k-qlora", self.language_workload("gsm8k-lora", {"model.dtype": "nf4"}))

    def phoenix_t5(self) -> None:
        work = self.language_workload("phoenix-t5")
        results = self._train("phoenix-t5", work, {_OURS: work.podtrain(), _TUNED: work.trainer(**GROUPED)})
        self.report.add("phoenix-t5", results, (_OURS, _TUNED))

    def bert_base(self) -> None:
        keys = {"model.pretrained": "google-bert/bert-base-uncased", "train.precision": "bf16", "optimizer.lr": 5e-5}
        self._against_trainer("bert-base", self.workload("wnut-ner", keys))

    def scaling(self) -> None:
        work = self.workload("wnut-ner", {"train.max_steps": 75, "train.device": "cpu"})
        contenders = {
            name: work.podtrain(procs=procs, environment={"OMP_NUM_THREADS": "1"})
            for name, procs in (("2 processes", 2), ("1 process", 1))
        }
        run_in_turn([each.runner for each in contenders.values()], STEP)
        results = {name: Measured(each.rates(), "tokens/s", each.runner) for name, each in contenders.items()}
        self.report.add("scaling", results, ("2 processes", "1 process"))

    def distillation(self) -> None:
        teacher = {"output": fresh_output(self.scratch), **self.overrides}
        Trainer(load_experiment(self.experiments / "banking77-classify.yaml", teacher)).fit()
        work = self.workload("banking77-distill", {"distill.teacher": teacher["output"]})
        rounds = [
            {_OURS: work.podtrain(), "teacher at every step": work.peer("plain_loop", "teacher")}
            for _ in range(self.rounds)
        ]
        for contenders in rounds:
            run_in_turn([each.runner for each in contenders.values()], STEP)
        results = {
            name: Measured([each[name].steps()[0].sum() for each in rounds], "s", first.runner, work.quality(first))
            for name, first in rounds[0].items()
        }
        self.report.add("distillation", results, (_OURS, "teacher at every step"))

    def emobank_probe(self) -> None:
        """The second head finds the first one's embeddings in the cache."""
        caches = [fresh_output(self.scratch) for _ in range(self.rounds)]
        for name, head in (("emobank-probe", "single_linear"), ("second head", "double_linear")):
            rounds = []
            for cache in caches:
                keys = {"model.type": head, "data.cache": cache, "output": fresh_output(self.scratch)}
                experiment = load_experiment(self.experiments / "emobank-probe.yaml", keys)
                script = [sys.executable, "-m", "benchmarks.speed.peers.sentence_probe"]
                rounds.append((podtrain(experiment), Runner([*script, json.dumps(experiment.to_dict())], ALLOCATOR)))
                run_in_turn([rounds[-1][0].runner, rounds[-1][1]])
            ours, peer = rounds[0]
            errors = ours.folder().status().best.value, float(peer.lines[-1][1].split()[1])
            results = {
                _OURS: Measured([each.runner.seconds for each, _ in rounds], "s", ours.runner, f"mse {errors[0]:.4f}"),
                "by hand": Measured([each.seconds for _, each in rounds], "s", peer, f"mse {errors[1]:.4f}"),
            }
            self.report.add(name, results, (_OURS, "by hand"))

    def predict(self) -> None:
        work = self.prediction_workload()
        rounds = [{_OURS: work.podtrain(), "`pipeline`": work.pipeline()} for _ in range(self.rounds)]
        self.report.add("predict", time_predictions(rounds), (_OURS, "`pipeline`"))

    def generation(self) -> None:
        self._against_generators("generation", self.generation_workload(32))

    def samples(self) -> None:
        self._against_generators("samples", self.generation_workload(16, samples=8))

    def merge(self) -> None:
        self._against_peft("merge", SMOL_LM)

    def merge_wide(self) -> None:
        self._against_peft("merge-wide", wide_model(self.scratch / "wide"))

    def start_up(self) -> None:
        command = Path(sys.executable).with_name("podtrain")
        commands = {
            "`--help`": [command, "--help"],
            "`render`": [command, "render", Path(__file__).parents[2] / "deploy/example.yaml"],
            "`import torch`": [sys.executable, "-c", "import torch"],
        }
        rounds = [{name: Runner(words) for name, words in commands.items()} for _ in range(5 * self.rounds)]
        for runners in rounds:
            run_in_turn(list(runners.values()))
        results = {name: Measured([each[name].seconds for each in rounds], "s") for name in commands}
        self.report.add("start-up", results, ("`--help`", "`import torch`"), ("`render`", "`import torch`"))

    def first_step(self) -> None:
        values, rounds = tiny_experiment(self.experiments.with_name("data") / "banking77", self.scratch, TINY_BERT), []
        for _ in range(5 * self.rounds):
            experiment = load_experiment(values, {"name": "first-step", "output": fresh_output(self.scratch)})
            rounds.append({_OURS: podtrain(experiment).runner, "script": script_for(values)})
            run_in_turn(list(rounds[-1].values()))
        results = {name: Measured([each[name].times_of(STEP)[0] for each in rounds], "s") for name in rounds[0]}
        self.report.add("first step", results, (_OURS, "script"))

    def workload(self, name: str, overrides: Mapping[str, Any] | None = None) -> Workload:
        return Workload(self.experiments / f"{name}.yaml", self.scratch, {**(overrides or {}), **self.overrides})

    def language_workload(self, name: str, overrides: Mapping[str, Any] | None = None) -> LanguageWorkload:
        file = self.experiments.with_name("experiments-next") / f"{name}.yaml"
        return LanguageWorkload(file, self.scratch, {"validation.examples": 0, **(overrides or {}), **self.overrides})

    def prediction_workload(self) -> PredictionWorkload:
        return PredictionWorkload(self.experiments.with_name("data") / "banking77", self.scratch, self.rows)

    def generation_workload(self, prompts: int, samples: int = 0) -> GenerationWorkload:
        prompts = min(prompts, -(-self.rows // (samples or 1)))
        gsm8k = self.experiments.with_name("data") / "gsm8k"
        return GenerationWorkload(gsm8k, self.scratch, prompts, self.new_tokens, samples)

    def _against_peft(self, name: str, pretrained: str) -> None:
        self.report.add(name, MergeWorkload(pretrained, self.scratch).measure(self.rounds), (_OURS, "peft"))

    def _against_generators(self, name: str, work: GenerationWorkload) -> None:
        results = work.measure([{_OURS: work.podtrain()} | work.peers() for _ in range(self.rounds)])
        self.report.add(name, results, *((_OURS, peer) for peer in results if peer != _OURS))

    def _against_trl(self, name: str, work: LanguageWorkload) -> None:
        peers = {"TRL, one by one": work.trainer_in_parts(1, **IN_ORDER)}
        if work.task.context.autocast_dtype and work.task.context.device.type == "cpu":  # groups are far slower there
            peers["TRL, one by one, no autocast"] = work.trainer_in_parts(1, bf16=False, **IN_ORDER)
        else:
            peers["TRL, grouped"] = work.trainer_in_parts(4, **GROUPED)
        results = self._train(name, work, {_OURS: (ours := work.podtrain()), **peers}, counted_steps=1)
        self.report.add(name, results, *((_OURS, peer) for peer in peers))
        stored = sum(file.stat().st_size for file in ours.output.rglob("*") if file.is_file())
        print(f"The run folder of {name} has {stored / 1e6:.0f} MB.")

    def _against_trainer(self, name: str, work: Workload) -> None:
        results = self._train(name, work, {_OURS: work.podtrain(), _TUNED: _tuned_trainer(work)})
        self.report.add(name, results, (_OURS, _TUNED))

    def _train(
        self, workload: str, work: Workload, contenders: dict[str, Contender], counted_steps: int = 5
    ) -> dict[str, Measured]:
        """The yardstick takes its turns among the contenders, so that it meets the same machine."""
        yardstick, flops = work.yardstick(), work.flops_per_token(counted_steps)
        run_in_turn([each.runner for each in (*contenders.values(), yardstick)], STEP)
        for name, each in contenders.items():
            seconds, tokens = each.steps()
            print(f"{name}: {tokens.sum():,} tokens in {seconds.sum():.1f} s.", file=sys.stderr, flush=True)
        product = next(line for _, line in yardstick.runner.lines if line.startswith("fastest "))
        self.report.add_matrix_rate(workload, yardstick.rates(), product.removeprefix("fastest "))
        cost = flops / statistics.median(yardstick.rates())
        quality = work.quality if self.scores else lambda _: ""
        return {
            name: Measured(each.rates(), "tokens/s", each.runner, quality(each), statistics.median(each.rates()) * cost)
            for name, each in contenders.items()
        }


def _tuned_trainer(work: Workload) -> Contender:
    """Trainer's default, batches that are not grouped by length, is slower on every workload."""
    return work.peer("hugging_face", "group_by_length")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def _scraping(port: int) -> Iterator[None]:
    over = threading.Event()

    def scrape() -> None:
        while not over.wait(15):
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
                reply.read()

    threading.Thread(target=scrape, daemon=True).start()
    try:
        yield
    finally:
        over.set()
