"""The teacher in distillation: a fine-tuned model whose logits for the training data are computed once and cached."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.data.examples import Examples
from train_entry.data.plan import evaluation_batches
from train_entry.distributed.context import Context
from train_entry.models.tokens import concat_ranges
from train_entry.pod_contract import FIRST_RELEASE
from train_entry.runs.identity import model_identity
from train_entry.storage.records import digest

TEACHER_KEY = "distill.teacher"
_BATCH_TOKENS = 2048


class Teacher:
    """The model of `distill.teacher`. It runs in a task of its own, since its tokenizer may not be the student's."""

    def __init__(self, task_class: type[Any], student: Experiment, context: Context) -> None:
        """`task_class` is the student's, a subclass of `LabellingTask`. The model is loaded only on a cache miss."""
        assert student.distill
        self._path = student.distill.teacher
        self._task_class = task_class
        self._context = context
        # The student's model keys and length limit say nothing about the teacher, which has its own stored with it.
        data_config = student.data.model_copy(update={"max_length": None})
        self._experiment = student.model_copy(
            update={"distill": None, "model": task_class.Model(), "data": data_config}
        )

    def logits(self, examples: Examples, contents: list[Any], corrections: list[str]) -> Tensor:
        """Returns the logits of all the examples' units, (units, labels). This is a collective.

        The cache key holds `contents`, which is what the model sees of each example, and `corrections`, which names
        what makes these logits differ from those of the first release.
        """
        context = self._context
        identity = context.ranks.run_on_main(lambda: model_identity(self._path, context.revisions, TEACHER_KEY))
        if corrections and context.first_version == FIRST_RELEASE:
            log.info(
                "Notice: podtrain %s computed the logits of %s wrongly. They are corrected, so the losses will differ.",
                FIRST_RELEASE,
                self._path,
            )
        key = ["teacher", self._experiment.task, identity, digest(json.dumps(contents).encode()), *corrections]
        return context.cache.get_or_compute(key, lambda: self._compute(examples))

    def _compute(self, examples: Examples) -> Tensor:
        log.info("Computing the logits of %s for %s examples.", self._path, f"{len(examples):,}")
        task = self._task_class().bound_to(self._experiment)
        task.context = context = self._context
        # Whether the model is loaded must not shift the random numbers that follow.
        with torch.random.fork_rng(devices=[]):
            model = task.load_pretrained(self._path).eval().to(context.device)
        data = task.encode(examples, training=False)
        batches = evaluation_batches(len(data), task.lengths(data), None, _BATCH_TOKENS)

        def batch_logits(indices: np.ndarray) -> np.ndarray:
            with torch.no_grad():
                return task.logits(model, context.to_device(data.inputs.take(indices))).cpu().numpy()

        logits = np.concatenate(list(context.map_distributed(batches, batch_logits)))
        example_order = np.concatenate(batches)
        unit_order = concat_ranges(data.unit_starts[example_order], data.unit_counts[example_order])
        return torch.from_numpy(logits[np.argsort(unit_order)])
