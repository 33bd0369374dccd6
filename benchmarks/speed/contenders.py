"""One experiment, set up so that podtrain and its peers start from the same weights and are scored in the same way."""

import json
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.flops import counting_flops
from benchmarks.speed.turns import Runner
from train_entry import Draw, Experiment, Trainer, load_experiment
from train_entry.config.document import dump_yaml
from train_entry.data.plan import BatchPlan, total_steps
from train_entry.distributed.devices import has_bf16
from train_entry.optim.schedules import warmup_steps
from train_entry.runs.folder import RunFolder
from train_entry.storage import Location
from train_entry.supervision.torchrun import ALLOCATOR
from train_entry.tasks.base import encode_split
from train_entry.training.evaluation.scoring import Evaluator

STEP = "step "
_START = "start$|Plan: |Computing the logits"


@dataclass(frozen=True)
class Contender:
    runner: Runner
    output: Path
    is_podtrain: bool

    def steps(self) -> tuple[np.ndarray, np.ndarray]:
        """Each step's seconds and real tokens."""
        seconds = np.diff([self.runner.times_of(_START)[0], *self.runner.times_of(STEP)])
        if self.is_podtrain:
            rows = self.folder().history()
            return seconds, np.array([row["tokens"] for row in rows if row["split"] == "train"])
        return seconds, np.array([int(line.split()[1]) for _, line in self.runner.lines if line.startswith(STEP)])

    def rates(self) -> list[float]:
        """Returns the real tokens per second in each third of the run."""
        seconds, tokens = (np.array_split(values, 3) for values in self.steps())
        return [part.sum() / took.sum() for part, took in zip(tokens, seconds, strict=True)]

    def folder(self) -> RunFolder:
        return RunFolder(Location(str(self.output)))


def podtrain(experiment: Experiment, procs: int = 1, environment: Mapping[str, str] | None = None) -> Contender:
    """The real command, with its supervisor and torchrun."""
    file = experiment.output.path.with_suffix(".yaml")
    # Only the keys that were set, so that a checkout from before a new key can read the file too.
    file.write_text(dump_yaml(experiment.model_dump(mode="json", exclude_unset=True)))
    command = [sys.executable, "-P", "-m", "launcher", "run", file, "--procs", procs]
    return Contender(Runner(command, environment), experiment.output.path, is_podtrain=True)


def fresh_output(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch), "run")


class Workload:
    def __init__(self, file: Path, scratch: Path, overrides: Mapping[str, Any] | None = None) -> None:
        self.file, self.scratch, self.overrides = file, scratch, dict(overrides or {})
        with Trainer(self._experiment({})) as trainer:
            self.task, self.metric = trainer.task, trainer.experiment.validation.metric
        splits, experiment = self.task.splits(), trainer.experiment
        self._model = trainer.model
        self._train, self._val = (
            encode_split(self.task, split, training=False) for split in (splits.train, splits.val)
        )
        self._plan = BatchPlan(experiment.train, experiment.seed, len(self._train), self.task.lengths(self._train))
        self._steps = total_steps(experiment.train, self._plan.steps_per_epoch)
        self.start = fresh_output(scratch)
        self.start.mkdir()
        self.task.save(trainer.model, self.start)
        (self.start / "experiment.yaml").write_text(trainer.experiment.to_yaml())
        (self.start / "peer.json").write_text(json.dumps(self._given()))

    def podtrain(
        self, overrides: Mapping[str, Any] | None = None, procs: int = 1, environment: Mapping[str, str] | None = None
    ) -> Contender:
        """It prints every step, which is how it is timed, and validates only at the end, as the peers do."""
        timed = {"logging.every_steps": 1, "validation.every_steps": self._steps}
        return podtrain(self._experiment(timed | dict(overrides or {})), procs, environment)

    def peer(self, module: str, variant: str, environment: Mapping[str, str] | None = None) -> Contender:
        output = fresh_output(self.scratch)
        command = [sys.executable, "-m", f"benchmarks.speed.peers.{module}", self.start, output, variant]
        return Contender(Runner(command, {**ALLOCATOR, **(environment or {})}), output, is_podtrain=False)

    def yardstick(self) -> Contender:
        command = [sys.executable, "-m", "benchmarks.speed.peers.matmul", self._torch_dtype, self._steps]
        return Contender(Runner(command, ALLOCATOR), self.start, is_podtrain=False)

    def quality(self, contender: Contender) -> str:
        """Returns the validation score of the contender's final weights."""
        folder = contender.output / "model" if contender.is_podtrain else contender.output
        model = self.task.auto_class.from_pretrained(folder).to(self.task.context.device)
        scores = Evaluator(self.task, model, self.task.experiment, self.task.context).evaluate(self._val)
        return f"{self.metric} {scores[self.metric]:.3f}"

    def flops_per_token(self, steps: int = 10) -> float:
        """Counts the matrix products of podtrain's forward and backward pass, so padding is a credit to nobody."""
        tokens = 0
        with counting_flops() as flops:
            for step in range(min(steps, self._steps)):
                indices = self._plan.batch(step)
                batch = self.task.context.to_device(self.task.batch(self._train, Draw(indices, 0)))
                with self.task.context.autocast():
                    loss = self.task.losses(self.task.forward(self._model.train(), batch), batch)["loss"]
                loss.backward()
                tokens += int(self.task.lengths(self._train)[indices].sum())
        return flops() / tokens

    def _experiment(self, overrides: Mapping[str, Any]) -> Experiment:
        return load_experiment(self.file, self.overrides | {"output": fresh_output(self.scratch), **overrides})

    def _given(self) -> dict[str, Any]:
        examples = [self._example(index) for index in range(len(self._train))]
        return {"task": self.task.experiment.task, "arguments": self._arguments(), "examples": examples}

    def _example(self, index: int) -> dict[str, Any]:
        task, data = self.task, self._train
        if task.experiment.task == "masked_lm":
            return {"input_ids": data.sequences[index].tolist()}
        batch = task.batch(data, Draw(np.array([index])))
        if task.experiment.task == "classification":
            return {"input_ids": batch.inputs.ids.tolist(), "labels": int(batch.labels)}
        labels = np.full(len(batch.inputs.tokens.ids), -100)
        labels[batch.inputs.starts] = batch.labels
        return {"input_ids": batch.inputs.tokens.ids.tolist(), "labels": labels.tolist()}

    @property
    def _precision(self) -> str:
        context = self.task.context
        return context.build.precision_for(self.task.experiment.train.precision, has_bf16(context.device))

    @property
    def _torch_dtype(self) -> str:
        return {"fp32": "float32", "bf16": "bfloat16"}[self._precision]

    def _arguments(self) -> dict[str, Any]:
        keys = self.task.experiment
        return {
            "max_steps": self._steps,
            "per_device_train_batch_size": keys.train.batch_size,
            "learning_rate": keys.optimizer.lr,
            "weight_decay": keys.optimizer.weight_decay,
            "adam_beta1": keys.optimizer.betas[0],
            "adam_beta2": keys.optimizer.betas[1],
            "adam_epsilon": keys.optimizer.eps,
            "max_grad_norm": keys.train.clip_norm or 0,
            "lr_scheduler_type": keys.schedule.type,
            "warmup_steps": warmup_steps(keys.schedule, self._steps),
            "bf16": self._precision == "bf16",
            "use_cpu": self.task.context.device.type == "cpu",
            "seed": keys.seed,
        }
