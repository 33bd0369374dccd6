"""Compares this podtrain with another checkout of it, in the same turns."""

import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.contenders import STEP, Contender, Workload, fresh_output, podtrain
from benchmarks.speed.first_step import TINY_BERT, tiny_experiment
from benchmarks.speed.generation import GenerationWorkload
from benchmarks.speed.prediction import time_predictions
from benchmarks.speed.report import Measured
from benchmarks.speed.turns import Runner, run_in_turn
from benchmarks.speed.workloads import Bench
from train_entry import Trainer, load_experiment

_OURS, _BASELINE = "podtrain", "baseline"


@dataclass
class BaselineBench:
    """The workloads of `Bench`, with the other checkout in place of the peers."""

    bench: Bench
    checkout: Path

    def wnut_ner(self) -> None:
        self._compare_training("wnut-ner", self.bench.workload("wnut-ner", {"checkpoint.every_steps": 100}))

    def wikitext_mlm(self) -> None:
        self._compare_training("wikitext-mlm", self.bench.workload("wikitext-mlm"))

    def banking77_classify(self) -> None:
        self._compare_training("banking77-classify", self.bench.workload("banking77-classify"))

    def gsm8k_lora(self) -> None:
        self._compare_training("gsm8k-lora", self.bench.language_workload("gsm8k-lora"))

    def gsm8k_qlora(self) -> None:
        self._compare_training("gsm8k-qlora", self.bench.language_workload("gsm8k-lora", {"model.dtype": "nf4"}))

    def phoenix_t5(self) -> None:
        self._compare_training("phoenix-t5", self.bench.language_workload("phoenix-t5"))

    def bert_base(self) -> None:
        keys = {"model.pretrained": "google-bert/bert-base-uncased", "train.precision": "bf16", "optimizer.lr": 5e-5}
        self._compare_training("bert-base", self.bench.workload("wnut-ner", keys))

    def scaling(self) -> None:
        work = self.bench.workload("wnut-ner", {"train.max_steps": 75, "train.device": "cpu"})
        self._compare_training("scaling", work, procs=2)

    def distillation(self) -> None:
        bench = self.bench
        teacher = {"output": fresh_output(bench.scratch), **bench.overrides}
        Trainer(load_experiment(bench.experiments / "banking77-classify.yaml", teacher)).fit()
        work = bench.workload("banking77-distill", {"distill.teacher": teacher["output"]})
        self._compare_training("distillation", work)

    def emobank_probe(self) -> None:
        """Times the whole command, once to fill each version's cache, and then for further heads."""
        caches = {name: fresh_output(self.bench.scratch) for name in self._environments()}
        heads = ("emobank-probe", "single_linear", 1), ("second head", "double_linear", self.bench.rounds)
        for workload, head, count in heads:
            rounds = []
            for _ in range(count):
                contenders = {}
                for name, environment in self._environments().items():
                    keys = {"model.type": head, "data.cache": caches[name], "output": fresh_output(self.bench.scratch)}
                    experiment = load_experiment(self.bench.experiments / "emobank-probe.yaml", keys)
                    contenders[name] = podtrain(experiment, 1, environment)
                run_in_turn([each.runner for each in contenders.values()])
                rounds.append(contenders)
            results = {
                name: Measured([each[name].runner.seconds for each in rounds], "s", first.runner, _weights(first))
                for name, first in rounds[0].items()
            }
            self.bench.report.add(workload, results, (_OURS, _BASELINE))

    def predict(self) -> None:
        """The other checkout must be able to read this one's runs."""
        work = self.bench.prediction_workload()
        rounds = [
            {name: work.podtrain(environment=environment) for name, environment in self._environments().items()}
            for _ in range(self.bench.rounds)
        ]
        self.bench.report.add("predict", time_predictions(rounds), (_OURS, _BASELINE))

    def generation(self) -> None:
        self._compare_generation("generation", self.bench.generation_workload(32))

    def samples(self) -> None:
        self._compare_generation("samples", self.bench.generation_workload(16, samples=8))

    def start_up(self) -> None:
        example = Path(__file__).parents[2] / "deploy/example.yaml"
        for workload, words in {"`--help`": ["--help"], "`render`": ["render", example]}.items():
            command = [sys.executable, "-P", "-m", "launcher", *words]
            rounds = [{name: Runner(command, env) for name, env in self._environments().items()} for _ in range(15)]
            for runners in rounds:
                run_in_turn(list(runners.values()))
            results = {name: Measured([each[name].seconds for each in rounds], "s") for name in rounds[0]}
            self.bench.report.add(workload, results, (_OURS, _BASELINE))

    def first_step(self) -> None:
        bench, seconds = self.bench, {_OURS: [], _BASELINE: []}
        values = tiny_experiment(bench.experiments.with_name("data") / "banking77", bench.scratch, TINY_BERT)
        for _ in range(5 * bench.rounds):
            runners = {}
            for name, environment in self._environments().items():
                experiment = load_experiment(values, {"name": "first-step", "output": fresh_output(bench.scratch)})
                runners[name] = podtrain(experiment, 1, environment).runner
            run_in_turn(list(runners.values()))
            for name, runner in runners.items():
                seconds[name].append(runner.times_of(STEP)[0])
        bench.report.add(
            "first step", {name: Measured(each, "s") for name, each in seconds.items()}, (_OURS, _BASELINE)
        )

    def _environments(self) -> dict[str, dict[str, str]]:
        checkouts = {_OURS: Path(__file__).parents[2], _BASELINE: self.checkout}
        return {
            # One version need not be able to read what another has cached.
            name: {"PYTHONPATH": str(checkout), "PODTRAIN_CACHE": str(self.bench.scratch / f"cache-of-{name}")}
            for name, checkout in checkouts.items()
        }

    def _compare_generation(self, name: str, work: GenerationWorkload) -> None:
        environments = self._environments().items()
        rounds = [{version: work.podtrain(each) for version, each in environments} for _ in range(self.bench.rounds)]
        self.bench.report.add(name, work.measure(rounds), (_OURS, _BASELINE))

    def _compare_training(self, name: str, work: Workload, procs: int = 1) -> None:
        contenders = {
            version: work.podtrain(procs=procs, environment=environment)
            for version, environment in self._environments().items()
        }
        run_in_turn([each.runner for each in contenders.values()], STEP)
        results = {
            version: Measured(each.rates(), "tokens/s", each.runner, _weights(each))
            for version, each in contenders.items()
        }
        self.bench.report.add(name, results, (_OURS, _BASELINE))


def _weights(contender: Contender) -> str:
    """Returns the start of the best model's hash, which is equal where the two versions give the same bits."""
    files = contender.folder().models.current().files
    return "weights " + (files.get("adapter_model.safetensors") or files["model.safetensors"]).sha256[:8]
