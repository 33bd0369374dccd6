"""The checks and defaults that transformer tasks share. Imports no torch."""

from typing import ClassVar

from train_entry.config.section import KeyProblem, Section
from train_entry.models.config import TransformerModel
from train_entry.tasks.base import TaskSpec


class TransformerSpec(TaskSpec):
    Model: ClassVar[type[Section]] = TransformerModel
    defaults = {"optimizer": {"lr": 5e-5}}

    def check(self) -> None:
        keys = self.model_keys
        if keys.pretrained is None and self.experiment.train.init_from is None:
            if "model_type" not in keys.config:
                raise KeyProblem("model.pretrained", "name a model, or give model.config.model_type for a new one.")
            if keys.tokenizer is None:
                raise KeyProblem("model.tokenizer", "a model from scratch needs a tokenizer. Name one.")
        super().check()
