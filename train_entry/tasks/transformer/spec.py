"""The checks and defaults that transformer tasks share. This module imports no torch."""

from typing import ClassVar

from train_entry.config.section import KeyProblem, Section
from train_entry.models.config import TransformerModel
from train_entry.tasks.streaming import StreamingSpec


class TransformerSpec(StreamingSpec):
    """The spec of a task whose model is a pretrained one or is built from a transformers config."""

    Model: ClassVar[type[Section]] = TransformerModel
    defaults = {"optimizer": {"lr": 5e-5}}

    @property
    def has_tokenizer(self) -> bool:
        return True

    def check(self) -> None:
        model_config = self.model_keys
        if model_config.pretrained is None and self.experiment.train.init_from is None:
            if model_config.lora:
                raise KeyProblem("model.lora", "it adapts a pretrained model. Name one in model.pretrained.")
            if "model_type" not in model_config.config:
                raise KeyProblem("model.pretrained", "name a model, or give model.config.model_type for a new one.")
            if model_config.tokenizer is None:
                raise KeyProblem("model.tokenizer", "a model from scratch needs a tokenizer. Name one.")
        if getattr(model_config, "control", None) == "random_encoder" and self.experiment.train.init_from:
            raise KeyProblem("model.control", "random weights would replace those of train.init_from. Remove one key.")
        if model_config.dtype == "bf16" and self.experiment.train.precision == "fp16":
            raise KeyProblem("model.dtype", "bf16 weights cannot be used with train.precision: fp16. Use bf16 there.")
        super().check()
