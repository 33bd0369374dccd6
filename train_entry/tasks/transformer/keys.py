"""The defaults and the checks of the keys that every task with a transformers model has. It imports no torch."""

from train_entry.config.experiment import Experiment
from train_entry.config.section import KeyProblem
from train_entry.models.config import TransformerModel

TRANSFORMER_DEFAULTS = {"optimizer": {"lr": 5e-5}}


def check_transformer_keys(experiment: Experiment) -> None:
    """Raises `KeyProblem` unless the keys name a model and a tokenizer that fit the `train` section."""
    model, train = experiment.model, experiment.train
    assert isinstance(model, TransformerModel)
    if model.pretrained is None and train.init_from is None:
        if model.lora:
            raise KeyProblem("model.lora", "it adapts a pretrained model. Name one in model.pretrained.")
        if "model_type" not in model.config:
            raise KeyProblem("model.pretrained", "name a model, or give model.config.model_type for a new one.")
        if model.tokenizer is None:
            raise KeyProblem("model.tokenizer", "a model from scratch needs a tokenizer. Name one.")
    if getattr(model, "control", None) == "random_encoder" and train.init_from:
        raise KeyProblem("model.control", "random weights would replace those of train.init_from. Remove one key.")
    if model.dtype == "bf16" and train.precision == "fp16":
        raise KeyProblem("model.dtype", "bf16 weights cannot be used with train.precision: fp16. Use bf16 there.")
