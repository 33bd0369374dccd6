"""Finds, for `validate --data`, the mistakes in an experiment's keys that only its model shows. No weights load."""

from train_entry.models.lora.targets import adapted_layers
from train_entry.models.pipeline import freeze
from train_entry.tasks.transformer.task import TransformerTask


def check_model_keys(task: object) -> None:
    """Raises `InputError` if `model.lora` or `model.freeze` names a part that the model lacks."""
    if isinstance(task, TransformerTask):
        model, keys = task.model_without_weights(), task.model_keys
        if keys.lora:
            adapted_layers(model, keys.lora.targets, [])
        freeze(model, keys.freeze)
