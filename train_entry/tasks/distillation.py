"""Distillation from a fine-tuned teacher, whose logits for the training data are computed once and cached.

Logits are (units, labels), where a unit is a text or a word. Each unit has a temperature of its own.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.cache.cached_map import MODEL_BLOCKS, CachedMap, MapSpec
from train_entry.config.loop import Distill
from train_entry.data.encoded import Arrays, Column, Table, counts_of, ragged
from train_entry.data.plan import evaluation_batches
from train_entry.data.streams import Examples, Stream
from train_entry.models.adaptations import Adaptations, FastPath
from train_entry.models.kernels.packing import prepare_for_inference
from train_entry.models.quantized.qlora import move_model
from train_entry.models.text.tokenizing import report_cut_texts
from train_entry.models.text.tokens import concat_ranges
from train_entry.models.trial import check_frozen_model
from train_entry.runs.starting.identity import model_identity

TEACHER_KEY = "distill.teacher"
_BATCH_TOKENS = 2048
_CHECKED_EXAMPLES = 8
_LOWEST_TEMPERATURE = 1e-2


def temperatures(config: Distill, student: Tensor, teacher: Tensor) -> Tensor:
    """Returns each unit's temperature, (units,), from the two models' logits, (units, labels).

    It is lower where the student has more to learn than in the rest of the micro-batch. `flsw` measures that by the
    cosine between the two models' logits, and `cwsm` by the student's highest probability.
    """
    student = student.detach()
    if config.temperature_schedule == "constant":
        return torch.full_like(student[:, 0], config.temperature)
    if config.temperature_schedule == "flsw":
        s, t = (logits / (logits.norm(dim=1, keepdim=True) + 1e-4) for logits in (student, teacher))
        weights = (1 - (s * t).sum(1)).clamp(min=0) ** config.gamma
    else:
        weights = 1 / (student.softmax(1).amax(1) + 1e-3)
    return (config.temperature + config.beta * (weights.mean() - weights)).clamp(min=_LOWEST_TEMPERATURE)


def distillation_sum(config: Distill, student: Tensor, teacher: Tensor) -> Tensor:
    """Returns the distillation loss summed over the units, from the two models' logits, (units, labels)."""
    student = student.to(teacher)
    temperature = temperatures(config, student, teacher)[:, None]
    if config.loss == "kd_mse":
        return ((student - teacher) / temperature).square().mean(1).sum()
    return -((teacher / temperature).softmax(1) * (student / temperature).log_softmax(1)).sum()


class Teacher:
    """The model of `distill.teacher`. It runs in a task of its own, since its tokenizer may not be the student's."""

    def __init__(self, student: Any) -> None:
        """`student` is a `TransformerHeadTask`. The teacher's model is loaded only if the cache lacks some logits."""
        self._path = student.experiment.distill.teacher
        self._context = student.context
        self._model: Any = None
        # The student's model keys and length limit say nothing about the teacher, which has its own stored with it.
        data_keys = student.data_keys.model_copy(update={"max_length": None})
        changes = {"distill": None, "model": student.Model(), "data": data_keys}
        self._task = type(student)().bound_to(student.experiment.model_copy(update=changes))
        build = student.context.build
        precision = "fp32" if student.model_keys.dtype == "fp32" else build.base_dtype()
        changes = {"precision": precision, "build": build.replace(precision=precision), "is_for_inference": True}
        self._task.context = dataclasses.replace(student.context, **changes)

    def logits(self, examples: Examples) -> Column:
        """Returns the teacher's logits, with one row for each unit of an example. This is a collective."""
        context, task, stream = self._context, self._task, self._task.as_stream(examples)
        identity = context.ranks.run_on_main(lambda: model_identity(self._path, context.revisions, TEACHER_KEY))
        key = ["teacher", task.experiment.task, identity, stream.content_digest(task.content)]
        work = MapSpec(
            cache_keys=lambda: [[key, context.build.adds_word_spaces, context.exact_platform, task.context.precision]],
            encode=lambda chunk: [self._compute(stream, chunk)],
            activity=f"Computing the logits of {{}} examples with {self._path}",
            blocks=MODEL_BLOCKS,
            report=functools.partial(report_cut_texts, what="the teacher's limit"),
        )
        return CachedMap(stream, work, context.cache).run(context.ranks)["logits"]

    def _load(self, stream: Stream) -> Any:
        """Loads the model, and checks its fast path on the stream's first examples, which are the same on all ranks."""
        task, context = self._task, self._task.context
        task.adaptations = Adaptations(fast_path=FastPath(is_on=False))  # so that no weight is packed before the check
        # Whether the model is loaded must not shift the random numbers that follow.
        with torch.random.fork_rng(devices=[]):
            model = move_model(task.load_pretrained(self._path).eval(), context.device)
        table = Table([task.tokenized(stream[:_CHECKED_EXAMPLES])])
        inputs = context.to_device(task.inputs(table, _batches(table)[0]))
        with context.autocast():
            outputs = functools.partial(task.logits, model, inputs)
            check_frozen_model(model, task.adaptations.fast_path, outputs, "the teacher's logits")
        if not task.experiment.has_own_task:  # a user's subclass may read the weights
            prepare_for_inference(model, task.adaptations, context.autocast_dtype)
        return model

    def _compute(self, stream: Stream, examples: list[Any]) -> Arrays:
        if self._model is None:
            self._model = self._load(stream)
        model, task, context = self._model, self._task, self._context
        table = Table([tokenized := task.tokenized(examples)])
        batches, parts = _batches(table), []
        for indices in batches:
            context.check_not_stopped()
            with torch.no_grad(), task.context.autocast():
                parts.append(task.logits(model, context.to_device(task.inputs(table, indices))).float().cpu().numpy())
        unit_counts = np.array([len(task.gold(example)) for example in examples])
        order = np.concatenate(batches)
        unit_order = concat_ranges((unit_counts.cumsum() - unit_counts)[order], unit_counts[order])
        return ragged("logits", np.concatenate(parts)[np.argsort(unit_order)], unit_counts) | counts_of(tokenized)


def _batches(table: Table) -> list[np.ndarray]:
    lengths = table["ids"].lengths
    return evaluation_batches(len(lengths), lengths, None, _BATCH_TOKENS)
