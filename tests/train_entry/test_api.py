import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import launcher
import train_entry
from tests.support.processes import free_port, podtrain, write_experiment
from tests.support.training import fit, folder_of, history, outcome_of, stop_at
from train_entry import Callback, InputError, Trainer, load_experiment
from train_entry.config.reading import read_document
from train_entry.loading import build_experiment

MINE = """
import pathlib

import torch

from digits import Digits

pathlib.Path(__file__).with_name("imported").touch()


class Mine(Digits):
    defaults = {"train": {"max_steps": 2, "clip_norm": 5.0}}

    def __init__(self):
        self.mode, self.hidden_size, self.directions = "mine", 8, {"accuracy": "max"}

    def metrics(self):
        return self.directions

    def build_model(self):
        return torch.nn.Sequential(torch.nn.BatchNorm2d(1), super().build_model())


class Sawtooth:
    def __init__(self, teeth: int):
        self.teeth = teeth

    def __call__(self, done, total):
        return 1 - done * self.teeth % total / total
"""


@pytest.fixture
def own(make, tmp_path, monkeypatch):
    """An experiment whose task lies beside it."""
    values = make("own_task")
    (tmp_path / "mine.py").write_text(MINE)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PODTRAIN_CODE_PATH", "")
    return values | {"task": "mine:Mine"}


def test_the_exports_are_deliberate():
    assert launcher.__all__ == ["Submission", "Suspension", "chat", "download", "render", "submit", "suspend"]
    assert " ".join(getattr(train_entry, name).__name__ for name in train_entry.__all__) == (
        "Callback Conversation DataPath DataSection Draw Experiment InputError KeyProblem ModelPath PodtrainError "
        "Reply Result Section Splits Step StreamingTask Task Trainer TrainingError load_experiment"
    )


def test_step_fit_and_the_command_give_the_same_run(own, tmp_path):
    file = write_experiment(tmp_path, own)
    podtrain("run", file)
    fit(file, {"output": tmp_path / "fit"})
    trainer, results = Trainer(load_experiment(file, {"output": tmp_path / "steps"})), []
    while not trainer.finished:
        results.append(trainer.step())
        torch.rand(3), trainer.evaluate("train"), trainer.predict("val")  # none of which may leave a trace
    assert outcome_of(own["output"]) == outcome_of(tmp_path / "fit") == outcome_of(tmp_path / "steps")
    rows = history(own["output"], "train")
    assert [(result.step, result.epoch) for result in results] == [(3, 1), (6, 2), (9, 3)]
    assert results[1].train_loss == pytest.approx(np.mean([row["loss"] for row in rows[3:6]]))
    assert trainer.step() == results[-1] and trainer.evaluate() == results[-1].metrics

    (tmp_path / "imported").unlink()
    for verb in ("status", "metrics", "compare", "render"):
        podtrain(verb, file, cwd=tmp_path)
    assert not (tmp_path / "imported").exists()
    assert json.loads(podtrain("evaluate", own["output"], "--json", cwd=tmp_path).stdout) == pytest.approx(
        folder_of(own["output"]).models.current().metrics
    )


def test_pods_get_the_same_experiment_from_a_render_that_imported_nothing(own, tmp_path):
    file = write_experiment(tmp_path, own | {"train": {"batch_size": 4}})
    unchecked = build_experiment(*read_document(file), imports=False).to_dict()
    assert not (tmp_path / "imported").exists()
    assert load_experiment(file).to_dict() == load_experiment(unchecked).to_dict()
    assert load_experiment(file).train.max_steps == 2


def test_under_a_users_own_torchrun(make, tmp_path):
    values = make("probe")
    file = write_experiment(tmp_path, values | {"train": {"micro_batches": 2}})
    fit(file, {"output": tmp_path / "alone", "data.cache": f"{values['output']}/cache"})
    (tmp_path / "train.py").write_text(f"from train_entry import Trainer\nTrainer({str(file)!r}).fit()\n")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    subprocess.run([*torchrun, tmp_path / "train.py"], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert folder_of(values["output"]).status().state == "succeeded"
    assert history(values["output"])[-1]["loss"] == pytest.approx(history(tmp_path / "alone")[-1]["loss"], abs=1e-5)


def test_evaluation_is_seeded_and_terms_must_go_by_the_same_names(make):
    trainer = Trainer(make("own_task"))
    trainer.task.forward = lambda model, batch: model(batch[0] + torch.randn_like(batch[0]))
    assert trainer.evaluate() == trainer.evaluate()
    trainer.task.losses = lambda output, batch: {"mse": output.sum()}
    with pytest.raises(InputError, match=r"losses\(\) gives the terms \['mse'\]"):
        trainer.fit()


def test_callbacks_see_everything_and_can_end_the_run(make):
    events = []

    class Watch(Callback):
        def on_step(self, trainer, step, losses):
            events.append(step)

        def on_validation(self, trainer, result):
            events.append("validation")
            return result.epoch == 2

        def on_end(self, trainer, result):
            events.append(folder_of(trainer.experiment.output).status().state)

    Trainer(make("probe"), callbacks=[Watch()]).fit()
    assert events == [1, 2, 3, "validation", 4, 5, 6, "validation", "succeeded"]


def test_opening_a_finished_run_leaves_it_finished(make):
    class EndEarly(Callback):
        def on_validation(self, trainer, result):
            trainer.checkpoint()
            return True

    values = make("probe")
    result = Trainer(values, callbacks=[EndEarly()]).fit()
    again = Trainer(values)
    assert again.finished and folder_of(values["output"]).status().state == "succeeded"
    assert again.fit() == result and again.evaluate() == result.metrics


def test_a_loaded_experiment_is_checked_for_the_ready_task(own, make, tmp_path):
    load_experiment(write_experiment(tmp_path, own))
    with pytest.raises(InputError, match="unknown key"):
        Trainer(load_experiment(make("probe")), sys.modules["mine"].Mine())


def test_a_null_against_a_tasks_default_reaches_the_workers_and_is_part_of_the_run(own, tmp_path):
    file = write_experiment(tmp_path, own | {"train": {"max_steps": 2, "clip_norm": None}})
    assert load_experiment(load_experiment(file).to_dict()).train.clip_norm is None
    fit(file)
    with pytest.raises(InputError, match=r"train\.clip_norm was unset"):
        fit(write_experiment(tmp_path, own | {"train": {"max_steps": 2}}))


def test_loss_terms_cannot_come_and_go(make):
    trainer = Trainer(make("own_task"))
    trainer.task.loss_weights = lambda done: {"loss": 1.0} | ({"late": 1.0} if done else {})
    with pytest.raises(InputError, match="weight 0"):
        trainer.fit()


def test_evaluate_and_predict_take_a_file(make, tmp_path):
    values = make()
    trainer = Trainer(values)
    assert trainer.fit().metrics == trainer.evaluate(values["data"]["val"])
    (tmp_path / "new.csv").write_text("text\nthe cat\n")
    assert trainer.predict(tmp_path / "new.csv")[0]["prediction"] in ("cat", "dog", "bird")


def test_an_own_optimizer_and_schedule_resume_exactly(own, tmp_path):
    own |= {"optimizer": {"type": "torch.optim:NAdam", "lr": 0.01, "betas": [0.8, 0.9]}}
    file = write_experiment(tmp_path, own | {"schedule": {"type": "mine:Sawtooth", "teeth": 3}})
    fit(file, {"output": tmp_path / "whole"})
    stop_at(file, 4)
    fit(file)
    assert outcome_of(own["output"]) == outcome_of(tmp_path / "whole")
    assert [row["lr"] for row in history(own["output"], "train")] == pytest.approx([0.01, 0.02 / 3, 0.01 / 3] * 3)


@pytest.mark.parametrize(("task", "criterion"), [("probe", "MSELoss"), ("tagging", "CrossEntropyLoss")])
def test_an_own_criterion_is_a_global_mean_too(make, tmp_path, task, criterion):
    values = make(task) | {"optimizer": {"type": "sgd", "lr": 0.1}, "train": {"micro_batches": 3}}
    built_in = fit(values, {"output": tmp_path / "b"})
    for name, weights in fit(values, {"model.criterion": f"torch.nn:{criterion}"}).items():
        np.testing.assert_allclose(weights, built_in[name], atol=1e-5)
    huber = {"model.criterion": "torch.nn:HuberLoss", "model.criterion_params.delta": 0.01, "output": tmp_path / "c"}
    assert Trainer(load_experiment(make("probe"), huber)).fit().val_loss < 0.05


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.chanels": 2}, r"model\.chanels: unknown key. Did you mean 'channels'"),
        ({"task": "mine:Sawtooth"}, r"not a subclass of podtrain\.Task"),
        ({"task": "nowhere:Task"}, r"task: cannot import 'nowhere:Task'.*cluster\.code"),
        ({"optimizer.type": "torch.optim:NAdam", "optimizer.epsilon": 1}, r"optimizer\.epsilon: unknown key"),
        ({"schedule": {"type": "mine:Sawtooth"}}, r"schedule\.teeth: mine:Sawtooth requires this key"),
        ({"schedule": {"type": "mine:Sawtooth", "teeth": "many"}}, r"schedule\.teeth: should be a valid integer"),
    ],
)
def test_mistakes_around_own_classes(own, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        load_experiment(write_experiment(tmp_path, own), overrides)


class WithDefaultPaths(train_entry.Task):
    class Model(train_entry.Section):
        pretrained: train_entry.ModelPath = "owner/model"
        words: train_entry.DataPath | None = "words.txt"


def test_a_paths_default_is_read_as_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    experiment = load_experiment(write_experiment(tmp_path, {"name": "a", "task": f"{__name__}:WithDefaultPaths"}))
    assert experiment.model.pretrained.on_hub
    assert experiment.to_dict()["model"] == {"pretrained": "owner/model", "words": str(tmp_path / "words.txt")}
