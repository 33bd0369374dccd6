"""What the tests of LoRA share."""

import torch

from launcher.actions.runs.downloading import download_model
from tests.support.inference import exporting_here
from tests.support.training import folder_of
from train_entry import Trainer, load_experiment
from train_entry.storage import Location


def with_lora(values, **model_keys):
    return values | {"model": values["model"] | {"lora": {"rank": 2}} | model_keys}


def trained(values, overrides=None):
    """Trains without validation, so that `model/` holds the last weights. Returns the trainer."""
    trainer = Trainer(load_experiment(values, {"data.val": None} | (overrides or {})))
    trainer.fit()
    return trainer


def logits_of(model, ids):
    inputs = {"input_ids": torch.tensor([ids])}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        return model.eval()(**inputs).logits.float()


def downloaded(run, target, merge=False, step=None, dtype=None):
    """Runs `download`, with the export in this process, which has imported transformers already."""
    with exporting_here():
        download_model(folder_of(run), Location(str(target)), merge, step=step, dtype=dtype)
    return target
