"""A task keeps each model's adapter apart, although it may build and load several models."""

import copy

import pytest
import torch
from safetensors.torch import load_file

from tests.support.models.lora import trained, with_lora
from train_entry import InputError, load_experiment
from train_entry.context import Context
from train_entry.distributed.ranks import Ranks
from train_entry.models.adaptations import FastPath
from train_entry.tasks.registry import task_of
from train_entry.training.starting.load import load


def loaded_run(values):
    experiment = load_experiment(values)
    task = task_of(experiment)
    return load(experiment, task, task.splits(), Context())


def saved_updates(task, model, folder):
    folder.mkdir()
    task.save(model, folder)
    weights = load_file(folder / "adapter_model.safetensors")
    return torch.cat([weight.flatten() for name, weight in weights.items() if "lora_B" in name])


def test_each_model_is_saved_with_its_own_adapter_after_a_rebuild_and_a_load(make, tmp_path):
    values = with_lora(make("classification"))
    earlier = trained(values, {"train.max_steps": 2})
    expected = saved_updates(earlier.task, earlier.model, tmp_path / "expected")
    loaded = loaded_run(values)
    for name, weight in loaded.model.named_parameters():
        if "lora_B" in name:
            weight.detach().fill_(7)

    loaded.rebuild()
    other = loaded.task.load(tmp_path / "run/model")
    assert saved_updates(loaded.task, loaded.model, tmp_path / "training").eq(7).all()
    assert saved_updates(loaded.task, other, tmp_path / "other").equal(expected) and expected.any()


def test_a_rebuild_does_not_reach_the_other_ranks(make):
    loaded, sizes = loaded_run(make("classification")), []
    group = loaded.context.ranks = Ranks(rank=0, world_size=2)
    loaded.task.setup = lambda splits: sizes.append(loaded.context.ranks.world_size)
    loaded.rebuild()
    assert sizes == [1] and loaded.context.ranks is group


def test_lora_refuses_a_model_other_than_the_one_that_was_built_for_it(make):
    task = loaded_run(with_lora(make("classification"))).task
    with pytest.raises(InputError, match="must return the model that its parent class builds"):
        task.adapt_model(copy.deepcopy(task.build_model()), FastPath())
