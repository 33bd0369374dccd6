import math

import numpy as np
import pytest
import torch
import transformers

from tests.support.training import fit, history, stop_at
from train_entry import InputError, Trainer, load_experiment
from train_entry.config.optimization import OPTIMIZERS, SCHEDULES
from train_entry.optim.optimizers import build_optimizer
from train_entry.optim.schedules import LearningRate
from train_entry.training.evaluation.selection import ModelSelection


def rates(kind, warmup=5, **options):
    rate = LearningRate(SCHEDULES[kind](type=kind, warmup_steps=warmup, **options), 0.1, warmup, 40, hidden_size=64)
    return [rate.at(done) for done in range(45)]


def peer_rates(make):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    schedule, found = make(optimizer), []
    for _ in range(40):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return found


@pytest.mark.parametrize(
    ("kind", "options", "peer", "peer_options"),
    [
        ("constant", {}, "constant_with_warmup", {}),
        ("linear", {}, "linear", {}),
        ("cosine", {}, "cosine", {}),
        ("cosine", {"min_lr": 0.01}, "cosine_with_min_lr", {"min_lr": 0.01}),
        ("cosine_restarts", {"cycles": 3}, "cosine_with_restarts", {"num_cycles": 3}),
        ("polynomial", {"power": 2.0}, "polynomial", {"power": 2.0, "lr_end": 0}),
        ("inverse_sqrt", {}, "inverse_sqrt", {}),
    ],
)
def test_schedules_equal_those_of_transformers(kind, options, peer, peer_options):
    assert rates(kind, **options)[:40] == pytest.approx(
        peer_rates(lambda o: transformers.get_scheduler(peer, o, 5, 40, peer_options))
    )


def test_the_other_schedules():
    schedules = torch.optim.lr_scheduler
    assert rates("step", 0, step_size=7, gamma=0.5)[:40] == pytest.approx(
        peer_rates(lambda o: schedules.StepLR(o, 7, 0.5))
    )
    assert rates("exponential", 0, gamma=0.9)[:40] == pytest.approx(
        peer_rates(lambda o: schedules.ExponentialLR(o, 0.9))
    )
    assert rates("noam", factor=2.0) == pytest.approx([2 / 8 * min(t**-0.5, t * 5**-1.5) for t in range(1, 46)])
    assert rates("polynomial", power=2.0)[40:] == [0] * 5
    assert min(rates("exponential", 0, gamma=0.5, min_lr=0.01)) == 0.01


@pytest.mark.parametrize(
    ("options", "scores", "reductions", "ending"),
    [
        ({"min_lr": 0.002}, [0, 1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 2, 2, 3], "fell below"),
        ({"stop_if_no_gain": True}, [3, 4, 4, 2, 4, 4, 4, 4], [0, 0, 1, 1, 1, 2, 2, 2], "no new best"),
    ],
)
def test_plateau(make, options, scores, reductions, ending):
    experiment = load_experiment(make() | {"schedule": {"type": "plateau", "factor": 0.5, "patience": 2} | options})
    config = experiment.validation.model_copy(update={"mode": "min"})
    rate = LearningRate(experiment.schedule, experiment.optimizer.lr, warmup=0, total=len(scores))
    selection = ModelSelection()
    for step, (score, expected) in enumerate(zip(scores, reductions, strict=True)):
        assert selection.ended_early is None
        selection.observe(config, rate, step, score, loss=1.0)
        assert selection.reductions == expected
    assert ending in selection.ended_early


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_optimizer_learns_and_resumes_exactly(make, tmp_path, kind):
    values = make("probe") | {"optimizer": {"type": kind, "lr": 1.0 if kind == "adadelta" else 0.02}}
    if kind == "sgd":
        values["optimizer"]["momentum"] = 0.9
    whole = fit(values, {"output": tmp_path / "whole"})
    stop_at(values, 4)
    np.testing.assert_equal(fit(values), whole)
    losses = [row["loss"] for row in history(values["output"], "val")]
    assert losses[-1] < losses[0]


def test_no_weight_decay_on_biases_and_norm_weights(tiny):
    model = transformers.AutoModel.from_pretrained(tiny())
    groups = build_optimizer(OPTIMIZERS["adamw"](weight_decay=0.1), model).param_groups
    decayed = {id(parameter) for group in groups if group["weight_decay"] for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert (id(parameter) in decayed) == ("bias" not in name and "LayerNorm" not in name), name


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_full_precision(make, tmp_path, precision, device):
    values, options = make(), {"model.dropout": 0.0, "optimizer.lr": 1e-4, "train.device": device}
    Trainer(load_experiment(values, options)).fit()
    Trainer(load_experiment(values, options | {"train.precision": precision, "output": tmp_path / "half"})).fit()
    full, half = ([row["loss"] for row in history(output)] for output in (values["output"], tmp_path / "half"))
    assert half == pytest.approx(full, rel=0.05)
    assert half != full


def test_an_fp16_overflow_skips_the_update_and_the_scale_survives_a_stop(make, tmp_path):
    values = make("probe")
    values["train"] |= {"precision": "fp16", "batch_size": 1, "epochs": 1}
    whole = fit(values, {"output": tmp_path / "whole"})
    norms = [row["gradient_norm"] for row in history(tmp_path / "whole", "train")]
    assert norms[0] is None and math.isfinite(norms[-1])
    stop_at(values, 10)
    np.testing.assert_equal(fit(values), whole)


def test_stored_state_follows_its_weights_by_name():
    def stepped(names):
        model = torch.nn.ParameterDict([(name, torch.zeros(2)) for name in names])
        optimizer = build_optimizer(OPTIMIZERS["sgd"](type="sgd", momentum=0.9), model)
        for position, weight in enumerate(model.values()):
            weight.grad = torch.full((2,), float(position))
        optimizer.step()
        return model, optimizer

    stored = stepped("abc")[1].state_dict()
    model, optimizer = stepped("cab")
    optimizer.load_state_dict(stored)
    assert [optimizer.state[model[name]]["momentum_buffer"][0] for name in "abc"] == [0, 1, 2]
    with pytest.raises(InputError, match="trains other weights"):
        stepped("abd")[1].load_state_dict(stored)
