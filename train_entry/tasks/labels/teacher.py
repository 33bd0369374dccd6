"""The teacher in distillation: a fine-tuned model whose logits for the training data are computed once and cached."""

import functools
from typing import Any

import numpy as np
import torch

from train_entry.cache.cached_map import MODEL_BLOCKS, CachedMap, MapSpec
from train_entry.config.experiment import Experiment
from train_entry.context import Context
from train_entry.data.encoded.columns import Arrays, Column, Table, counts_of, ragged
from train_entry.data.plan import evaluation_batches
from train_entry.data.streams import Stream
from train_entry.models.text.tokenizing import report_cut_texts
from train_entry.models.text.tokens import concat_ranges
from train_entry.runs.starting.identity import model_identity

TEACHER_KEY = "distill.teacher"
_BATCH_TOKENS = 2048


class Teacher:
    """The model of `distill.teacher`. It runs in a task of its own, since its tokenizer may not be the student's."""

    def __init__(self, task_class: type[Any], student: Experiment, context: Context) -> None:
        """`task_class` is the student's, a subclass of `LabellingTask`. The model is loaded only on a cache miss."""
        assert student.distill
        self._path = student.distill.teacher
        self._context = context
        # The student's model keys and length limit say nothing about the teacher, which has its own stored with it.
        data_config = student.data.model_copy(update={"max_length": None})
        experiment = student.model_copy(update={"distill": None, "model": task_class.Model(), "data": data_config})
        self._task = task_class().bound_to(experiment)
        self._task.context = context

    def logits(self, examples: Stream) -> Column:
        """Returns the logits of each example, (units, labels). This is a collective."""
        context, task = self._context, self._task
        identity = context.ranks.run_on_main(lambda: model_identity(self._path, context.revisions, TEACHER_KEY))
        key = ["teacher logits", task.experiment.task, identity, examples.content_digest(task.content)]
        encoder = MapSpec(
            cache_keys=lambda: [[key, context.exact_platform]],
            encode=lambda chunk: [self._compute(chunk)],
            activity=f"Computing the logits of {{}} examples with {self._path}",
            blocks=MODEL_BLOCKS,
            report=functools.partial(report_cut_texts, what="the teacher's limit"),
        )
        return CachedMap(examples, encoder, context).run(context.ranks)["logits"]

    @functools.cached_property
    def _model(self) -> Any:
        # Whether the model is loaded must not shift the random numbers that follow.
        with torch.random.fork_rng(devices=[]):
            return self._task.load_pretrained(self._path).eval().to(self._context.device)

    def _compute(self, examples: list[Any]) -> Arrays:
        model, task, context = self._model, self._task, self._context
        table = Table([tokenized := task.tokenized(examples)])
        batches = evaluation_batches(len(examples), table["ids"].lengths, None, _BATCH_TOKENS)
        parts = []
        for indices in batches:
            context.check_not_stopped()
            with torch.no_grad():
                parts.append(task.logits(model, context.to_device(task.inputs(table, indices))).cpu().numpy())
        unit_counts = np.array([len(task.gold(example)) for example in examples])
        order = np.concatenate(batches)
        unit_order = concat_ranges((unit_counts.cumsum() - unit_counts)[order], unit_counts[order])
        return ragged("logits", np.concatenate(parts)[np.argsort(unit_order)], unit_counts) | counts_of(tokenized)
