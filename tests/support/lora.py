"""What the tests of LoRA share."""

import contextlib
import json
import subprocess
from pathlib import Path
from unittest import mock

import torch

from launcher.actions.downloading import download_model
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


def downloaded(run, target, merge=False):
    """Runs `download`, with the merge in this process, which has imported transformers already."""
    from train_entry.commands.merge import write_merged

    def merge_here(command, **options):
        write_merged(folder_of(run), Path(json.loads(command[-1])["folder"]), {})
        return subprocess.CompletedProcess(command, 0)

    with mock.patch("subprocess.run", merge_here) if merge else contextlib.nullcontext():
        download_model(folder_of(run), Location(str(target)), merge)
    return target
