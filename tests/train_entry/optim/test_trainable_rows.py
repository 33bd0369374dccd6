"""Training only the used rows of an embedding table gives the weights that training all of it does."""

import numpy as np
import pytest
import torch

from tests.support.training import checkpoint_tensors, encoded, fit, stop_at
from train_entry import Trainer, load_experiment
from train_entry.config.optimization import OPTIMIZERS
from train_entry.tasks.classification.task import Classification

TABLE = "bert.embeddings.word_embeddings.weight"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("decay", [0.0, 0.5])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_optimizer(make, tmp_path, monkeypatch, kind, decay, device):
    values = make() | {"optimizer": {"type": kind, "lr": 0.01, "weight_decay": decay}}
    values["train"] = {"epochs": 2, "batch_size": 8, "micro_batches": 2, "device": device}
    found = fit(values)
    monkeypatch.setattr(Classification, "used_rows", lambda *arguments: {})
    np.testing.assert_allclose(found[TABLE], fit(values, {"output": tmp_path / "whole"})[TABLE], atol=2e-5)


@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_unused_rows_have_no_optimizer_state_and_the_table_is_left_an_ordinary_one(make, task):
    trainer = Trainer(load_experiment(make(task)))
    trainer.fit()
    table = trainer.model.get_input_embeddings()
    used = len({table.padding_idx, *encoded(trainer, "train").table["ids"].take(np.arange(22)).tolist()})
    assert used < table.num_embeddings / 2
    stored = checkpoint_tensors(trainer.experiment.output)
    shapes = [tensor.shape for name, tensor in stored.items() if name.endswith("exp_avg")]
    assert (used, 16) in shapes and table.weight.shape not in shapes
    trainer.model.zero_grad()
    trainer.model(torch.tensor([[table.num_embeddings - 1]])).logits.sum().backward()
    assert table.weight.grad[-1].any()


@pytest.mark.parametrize(("before", "after"), [("used", "more"), ("more", "used"), ("used", "all"), ("all", "used")])
def test_a_checkpoint_resumes_when_the_trained_rows_have_changed(make, tmp_path, monkeypatch, before, after):
    values = make()
    unbroken = fit(values, {"output": tmp_path / "unbroken"})
    ways = {
        "used": Classification.used_rows,
        "more": lambda task, model, data: {model.get_input_embeddings(): np.arange(100)},
        "all": lambda *arguments: {},
    }
    monkeypatch.setattr(Classification, "used_rows", ways[before])
    stop_at(values, 4)
    monkeypatch.setattr(Classification, "used_rows", ways[after])
    np.testing.assert_allclose(fit(values)[TABLE], unbroken[TABLE], atol=2e-5)
