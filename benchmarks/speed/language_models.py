"""A language model's experiment, set up so that podtrain, TRL and Hugging Face Trainer train on the same tokens."""

import json
import sys
from typing import Any

import numpy as np
import peft

from benchmarks.speed.contenders import Contender, Workload, fresh_output
from benchmarks.speed.peers.language_models import load_base
from benchmarks.speed.turns import Runner
from train_entry import Draw
from train_entry.models.sources import source_of
from train_entry.supervision.torchrun import ALLOCATOR
from train_entry.training.evaluation.scoring import Evaluator

GROUPED = {"train_sampling_strategy": "group_by_length"}
IN_ORDER = {"train_sampling_strategy": "sequential"}


class LanguageWorkload(Workload):
    def trainer(self, **settings: Any) -> Contender:
        """Returns TRL's SFTTrainer for a decoder, and else Trainer. `settings` are its further arguments."""
        output = fresh_output(self.scratch)
        module = "benchmarks.speed.peers.language_models"
        command = [sys.executable, "-m", module, self.start, output, json.dumps(settings)]
        return Contender(Runner(command, ALLOCATOR), output, is_podtrain=False)

    def trainer_in_parts(self, size: int, **settings: Any) -> Contender:
        """The same step as several smaller batches, which have less padding."""
        parts = self.task.experiment.train.batch_size // size
        return self.trainer(per_device_train_batch_size=size, gradient_accumulation_steps=parts, **settings)

    def quality(self, contender: Contender) -> str:
        """Returns the scores of the final weights."""
        if contender.is_podtrain:
            scores = [row for row in contender.folder().history() if row["split"] == "val"][-1]
        else:
            model = self._trained_model(contender).to(self.task.context.device)
            scores = Evaluator(self.task, model, self.task.experiment, self.task.context).evaluate(self._val)
        return ", ".join(f"{name} {scores[name]:.3f}" for name in dict.fromkeys(("loss", self.metric)))

    def _trained_model(self, peer: Contender) -> Any:
        """Loads a peer's model in fp32. transformers loads an adapter together with its base, if that is plain."""
        if self.task.model_keys.dtype != "nf4":
            return self.task.auto_class.from_pretrained(peer.output, dtype="float32")
        base = load_base(self._given() | {"base_dtype": "float32"}).dequantize()
        return peft.PeftModel.from_pretrained(base, peer.output).merge_and_unload()

    def _given(self) -> dict[str, Any]:
        keys, context = self.task.model_keys, self.task.context
        folder = source_of(keys.pretrained, context.revisions).folder(weights=True)
        lora = keys.lora and {"r": keys.lora.rank, "lora_alpha": keys.lora.alpha, "target_modules": keys.lora.targets}
        # Only the examples of podtrain's steps, so that a peer's order of batches cannot give it other tokens.
        examples = [self._example(index) for step in range(self._steps) for index in self._plan.batch(step)]
        given = {"task": self.task.experiment.task, "arguments": self._arguments(), "examples": examples}
        return given | {"model": str(folder), "lora": lora, "base_dtype": self._torch_dtype, "nf4": keys.dtype == "nf4"}

    def _example(self, index: int) -> dict[str, Any]:
        batch = self.task.batch(self._train, Draw(np.array([index]), 0))
        if self.task.experiment.task == "seq2seq":
            return {"input_ids": batch.sources.ids.tolist(), "labels": batch.tokens.ids.tolist()}
        ids = batch.tokens.ids.numpy()
        return {"input_ids": ids.tolist(), "labels": np.where(batch.is_target, ids, -100).tolist()}
