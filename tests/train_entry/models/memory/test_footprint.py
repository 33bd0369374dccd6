"""The estimate of memory, against the allocator's own record of real passes."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.models.sized import MODELS, sized_experiment
from tests.support.training import encoded
from train_entry import Draw, Trainer, load_experiment
from train_entry.commands.checks import Machine, measure
from train_entry.data.loads import Load
from train_entry.models.memory.footprint import Footprint

EXAMPLES = 6
SETTINGS = {
    "fp32": {},
    "bf16": {"train.precision": "bf16"},
    "recomputed": {"train.gradient_checkpointing": True},
    "partly recomputed": {"train.gradient_checkpointing": 1},
    "lora": {"train.precision": "bf16", "model.lora": {"rank": 4, "dropout": 0.1}},
    "stock": {},
    "dora": {"train.precision": "bf16", "model.lora": {"rank": 4, "dropout": 0.1, "use_dora": True}},
}

QUICK = [("llama", "bf16"), ("bert", "fp32"), ("t5", "recomputed"), ("mixtral", "lora")]


def peak_bytes(function):
    """Returns the most bytes that the function has allocated at one time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def shares_of_estimates(experiment, is_stock):
    """Returns the real peak over its estimate, for a training pass and for one without gradients."""
    with Trainer(experiment) as trainer:
        trainer.task.adaptations.fast_path.is_on = not is_stock
        task, model, data = trainer.task, trainer.model, encoded(trainer, "train")
        lengths, batch = task.lengths(data).astype(np.int64), task.batch(data, Draw(np.arange(EXAMPLES), 0))

        def loss():
            with task.context.autocast():
                return task.losses(task.forward(model, batch), batch)["loss"]

        for weight in model.parameters():  # as the loop's buffer is, which the estimate has apart
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        in_training = peak_bytes(lambda: loss().backward())
        model.eval()
        without_gradients = peak_bytes(torch.no_grad()(loss))
    footprint = Footprint.of(
        experiment, measure(experiment, Machine(0, None, has_bf16=False)).sizes, task.context.build, 1, 1
    )
    footprint = replace(footprint, is_stock=is_stock)
    load = Load(np.sort(lengths)[::-1])
    parts = footprint.parts(load)
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    if not (footprint.has_lora and experiment.task == "classification"):  # whose new head trains whole
        assert parts["optimizer"] / 2 == parts["gradients"] == pytest.approx(trained, rel=0.01)
    casts = parts["weights"] - sum(weight.nbytes for weight in model.parameters())
    for_inference = footprint.inference_bytes(load.longest) * EXAMPLES * load.longest
    return in_training / (parts["activations"] + casts), without_gradients / (for_inference + casts)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        pytest.param(name, setting, marks=() if (name, setting) in QUICK else pytest.mark.long)
        for name, setting in itertools.product(MODELS, SETTINGS)
        if name != "albert" or "recomputed" not in setting  # which it does not support
        if setting != "dora" or name in ("llama", "bert", "t5")
    ],
)
def test_real_passes_take_less_than_their_estimates_and_not_far_less(tmp_path, name, setting):
    experiment = load_experiment(sized_experiment(tmp_path, name, EXAMPLES), SETTINGS[setting])
    training, inference = shares_of_estimates(experiment, setting == "stock")
    assert 0.2 < training < 1 and inference < 1
