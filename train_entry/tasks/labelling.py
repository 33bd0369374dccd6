"""What classification and tagging share: each unit, a text or a word, gets a label, perhaps from a teacher."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.data.labels import Labels
from train_entry.data.plan import evaluation_batches
from train_entry.errors import InputError, listed, quoted
from train_entry.models.forward import padding_id
from train_entry.models.heads import label_names
from train_entry.models.packed_bert.encoder import is_known
from train_entry.models.sources import Source, source_of
from train_entry.models.tokens import spans
from train_entry.pod_contract import FIRST_RELEASE
from train_entry.runs.identity import model_identity
from train_entry.storage.records import digest
from train_entry.tasks import label_metrics
from train_entry.tasks.base import Draw, Examples, Splits
from train_entry.tasks.criteria import check_takes_labels, own_criterion
from train_entry.tasks.distillation import distillation_sum
from train_entry.tasks.transformer_task import TransformerTask

_TEACHER = "distill.teacher"
_TEACHER_BATCH_TOKENS = 2048
_FOR_NUMBERS = "To predict numbers, use task: probe with data.targets."


@dataclass(frozen=True)
class Encoded:
    inputs: Any
    """Has `ids`, `lengths`, and `take(indices)`."""
    units: np.ndarray
    """How many each example has. The fields below have a row for each unit."""
    first_units: np.ndarray
    gold: np.ndarray
    labels: Tensor
    teacher: Tensor | None = None

    def __len__(self) -> int:
        return len(self.units)


@dataclass(frozen=True)
class Batch:
    inputs: Any
    units: np.ndarray
    gold: np.ndarray
    labels: Tensor
    teacher: Tensor | None


class LabellingTask(TransformerTask):
    labels: Labels
    is_foreign = False
    """Whether the model came through `--model`, or is a teacher."""

    def gold(self, example: Any) -> Sequence[str | None]:
        """The label of each of an example's units."""
        raise NotImplementedError

    def content(self, example: Any) -> Any:
        """What the model sees of an example, as JSON values."""
        raise NotImplementedError

    def tokenized(self, examples: Examples) -> Any:
        raise NotImplementedError

    def logits(self, model: Any, inputs: Any) -> Tensor:
        """A row for each unit."""
        raise NotImplementedError

    def teacher_corrections(self, source: Source) -> list[str]:
        """Names what this teacher's logits owe to corrections since the first release, for the key of their cache."""
        return ["unpadded"] if self.depends_on_padding(source.settings()) else []

    def setup(self, splits: Splits) -> None:
        self._check_keys()
        found = {label for example in splits.train for label in self.gold(example) if label is not None}
        if distill := self.experiment.distill:
            teacher = source_of(distill.teacher, self.context.revisions, _TEACHER)
            self._take_labels(teacher, found, _TEACHER, "Choose a teacher for these labels.")
        elif self.origin and self.origin_task == self.experiment.task:
            advice = "For a new head on its encoder, remove train.init_from, and name that run in model.pretrained."
            self._take_labels(self.origin, found, "train.init_from", advice)
        else:
            self.labels = Labels.of_training_data(found)
        if (count := self.model_keys.config.get("num_labels", len(self.labels))) != len(self.labels):
            raise InputError(
                f"model.config.num_labels: it is {quoted(count)}, and the task has {len(self.labels)} labels. "
                f"Remove the key. {_FOR_NUMBERS}"
            )

    def head_config(self) -> dict[str, Any]:
        return {"id2label": dict(enumerate(self.labels.names)), "label2id": self.labels.ids}

    def load_pretrained(self, path: ModelPath) -> Any:
        model = super().load_pretrained(path)
        self.labels, self.is_foreign = Labels(label_names(model.config)), True
        if len(self.labels) < 2:
            raise InputError(f"{path} gives one number, and chooses no label. Name a model with two labels or more.")
        if model.config.problem_type not in (None, "single_label_classification"):
            log.warning(
                "%s was trained for %s, and is read as choosing one label: the one with the highest logit.",
                path,
                model.config.problem_type,
            )
        return model

    def load(self, folder: Path) -> Any:
        model = super().load(folder)
        self.is_foreign = False
        return model

    def encode(self, examples: Examples, training: bool) -> Encoded:
        per_example = [self.gold(example) for example in examples]
        found = {label for labels in per_example for label in labels if label is not None}
        names = self.labels.matching(found, self.is_foreign or bool(self.experiment.distill))
        gold = [label and names[label] for labels in per_example for label in labels]
        self.labels.report_unseen(gold)
        units = np.array([len(labels) for labels in per_example])
        ids = torch.tensor(self.labels.encode(gold))
        return Encoded(self.tokenized(examples), units, units.cumsum() - units, np.array(gold, dtype=object), ids)

    def precompute(self, data: Encoded, examples: Examples, training: bool) -> Encoded:
        """Adds the teacher's logits to the training data of a student."""
        return replace(data, teacher=self._teacher_logits(examples)) if training and self.experiment.distill else data

    def lengths(self, data: Encoded) -> np.ndarray:
        return np.asarray(data.inputs.lengths)

    def batch(self, data: Encoded, draw: Draw) -> Batch:
        units = data.units[draw.indices]
        rows = spans(data.first_units[draw.indices], units)
        teacher = None if data.teacher is None else data.teacher[rows]
        return Batch(data.inputs.take(draw.indices), units, data.gold[rows], data.labels[rows], teacher)

    def used_rows(self, model: Any, data: Encoded) -> dict[torch.nn.Embedding, np.ndarray]:
        if not is_known(model):  # another model may look up ids of its own, or tie the table to a head
            return {}
        return {model.get_input_embeddings(): np.append(data.inputs.ids, padding_id(model))}

    def loss_weights(self, done: float | None) -> dict[str, float]:
        distill = self.experiment.distill
        if distill is None or done is None:
            return {"loss": 1.0}
        hard = done if isinstance(distill.hard_weight, str) else distill.hard_weight
        return {"hard": hard, "distillation": 1 - hard}

    def counts(self, batch: Batch) -> dict[str, int]:
        known = label_metrics.known(batch.labels)
        return {"loss": known, "hard": known, "distillation": len(batch.labels)}

    def forward(self, model: Any, batch: Batch) -> Tensor:
        return self.logits(model, batch.inputs).to(batch.labels.device)

    def losses(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        hard = self._criterion(output, batch.labels)
        if batch.teacher is None or self.experiment.distill is None:
            return {"loss": hard}
        return {
            "loss": hard,
            "hard": hard,
            "distillation": distillation_sum(self.experiment.distill, output, batch.teacher),
        }

    @functools.cached_property
    def _criterion(self) -> Callable[[Tensor, Tensor], Tensor]:
        keys = self.model_keys
        return (
            own_criterion(keys.criterion, keys.criterion_params) if keys.criterion else label_metrics.cross_entropy_sum
        )

    def _check_keys(self) -> None:
        """Refuses the keys that ask for another task than one label for each unit."""
        keys = self.model_keys
        if keys.criterion:
            check_takes_labels(keys.criterion, f"Remove the key. {_FOR_NUMBERS}")
        problem_type = keys.config.get("problem_type")
        if problem_type not in (None, "single_label_classification") and not self.as_first_release:
            advice = _FOR_NUMBERS if problem_type == "regression" else "Train one classifier for each label."
            raise InputError(
                f"model.config.problem_type: {self.experiment.task} chooses exactly one label, and cannot train for "
                f"{quoted(problem_type)}. Remove the key. {advice}"
            )
        for name in sorted({"id2label", "label2id"} & keys.config.keys()):
            log.warning("model.config.%s has no effect, because the labels are named in the data. Remove it.", name)

    def _take_labels(self, source: Source, found: set[str], key: str, advice: str) -> None:
        """Takes the labels of a trained model, which must know all that were `found` in the training data."""
        settings = source.settings()
        if not settings:
            raise InputError(f"{key}: {source.name} has no config.json that can be read. Name a fine-tuned model.")
        named = settings.get("id2label") or {index: f"LABEL_{index}" for index in range(settings.get("num_labels", 2))}
        self.labels = Labels([str(named[index]) for index in sorted(named, key=int)])
        try:
            names = self.labels.matching(found, by_index=key == _TEACHER)
        except InputError:
            if key == _TEACHER:  # the message names the indices that would do
                raise
            names = {label: label for label in found}
        if foreign := sorted(label for label, name in names.items() if name not in self.labels.ids):
            raise InputError(
                f"{key}: its labels are {listed(self.labels.names)}; data.train has {quoted(foreign[0])}. {advice}"
            )

    def _teacher_logits(self, examples: Examples) -> Tensor:
        assert self.experiment.distill
        path, context = self.experiment.distill.teacher, self.context
        identity = context.ranks.run_on_main(lambda: model_identity(path, context.revisions, _TEACHER))
        content = digest(json.dumps([self.content(example) for example in examples]).encode())
        corrections = self.teacher_corrections(source_of(path, context.revisions, _TEACHER))
        if corrections and self.as_first_release:
            log.info(
                "Notice: podtrain %s computed the logits of %s wrongly. They are corrected, so the losses will differ.",
                FIRST_RELEASE,
                path,
            )
        key = ["teacher", self.experiment.task, identity, content, *corrections]
        return context.cache.get_or_compute(key, lambda: self._run_teacher(path, examples))

    def _run_teacher(self, path: ModelPath, examples: Examples) -> Tensor:
        log.info("Computing the logits of %s for %s examples.", path, f"{len(examples):,}")
        teacher = type(self)().bound_to(self.experiment.model_copy(update={"distill": None}))
        teacher.data_keys = self.data_keys.model_copy(update={"max_length": None})
        teacher.model_keys = self.Model()
        teacher.context = self.context
        with torch.random.fork_rng(devices=[]):
            model = teacher.load_pretrained(path).eval().to(self.context.device)
        data = teacher.encode(examples, training=False)
        batches = evaluation_batches(len(data), teacher.lengths(data), None, _TEACHER_BATCH_TOKENS)

        def compute(indices: np.ndarray) -> np.ndarray:
            with torch.no_grad():
                return teacher.logits(model, self.context.to_device(data.inputs.take(indices))).cpu().numpy()

        order = np.concatenate(batches)
        logits = np.concatenate(list(self.context.map_distributed(batches, compute)))
        return torch.from_numpy(logits[np.argsort(spans(data.first_units[order], data.units[order]))])
