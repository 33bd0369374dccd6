"""A run chooses its precision once, by its first devices, and everything that comes of it computes in that."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from launcher.actions.comparing.runs import compare_runs
from launcher.actions.runs.forking import fork
from launcher.actions.sweeping.sweep import Sweeper
from launcher.cli.results import status
from tests.support.cases import CASES, case
from tests.support.gpu import simulated_gpu
from tests.support.inference import exporting_here, printed
from tests.support.jobs.local_job import LocalJob
from tests.support.models.architectures import ARCHITECTURES, save_model
from tests.support.processes import on_ranks
from tests.support.sweeps import InProcess
from tests.support.training import encoded, folder_of, history, teacher_logits, train, train_until, weights_file
from train_entry import InputError, Trainer, load_experiment
from train_entry.commands.loaded_model import LoadedModel
from train_entry.commands.models import ModelRequest, find_model
from train_entry.storage import Location

long = pytest.mark.long
RELEASE = Path(__file__).parents[1] / "stored/format-2/release"
T4 = {"capability": (7, 5), "name": "Tesla T4"}
BRIEF = {"train.epochs": 1}
BF16, FP32 = torch.bfloat16, torch.float32


def types_in(trainer):
    """Returns the trainer's precision, and the types of its frozen weights."""
    frozen = {weight.dtype for weight in trainer.model.parameters() if not weight.requires_grad}
    return trainer.task.context.precision, frozen


def started(values, overrides=None, **options):
    with Trainer(load_experiment(values, overrides), **options) as trainer:
        return trainer


@pytest.mark.parametrize(
    ("hardware", "keys", "expected"),
    [
        (T4, {}, ("fp32", {FP32})),
        pytest.param({}, {"model.dtype": "fp32"}, ("bf16", {FP32}), marks=long),
        pytest.param({}, {"train.precision": "fp16"}, ("fp16", {FP32}), marks=long),
        pytest.param({}, {"train.device": "cpu"}, ("fp32", {FP32}), marks=long),
        pytest.param(
            {}, {"train.device": {r"bert\.pooler": "cuda:0", "classifier": "cpu"}}, ("fp32", {FP32}), marks=long
        ),
    ],
)
def test_the_precision_follows_the_device_and_the_base_follows_the_precision(make, hardware, keys, expected):
    values = make("classification_with_lora")
    with simulated_gpu(**hardware):
        assert types_in(started(values, keys)) == expected


def test_a_model_that_cannot_train_in_bf16_is_refused_with_the_key_to_set(make, tiny):
    values = make() | {"model": {"config": {"model_type": "yoso"}, "tokenizer": str(tiny("bert"))}}
    with simulated_gpu(), pytest.raises(InputError, match=r"YOSO.* Set train.precision: fp32"):
        started(values)


def test_a_run_keeps_what_its_first_start_chose_until_it_is_overwritten(make, tmp_path, messages, capsys):
    values, run = make("classification_with_lora"), folder_of(tmp_path / "run")
    with simulated_gpu():
        assert types_in(train_until(values, 1)) == ("bf16", {BF16})
    assert "(cuda, bf16)" in messages.text and "very slow" not in messages.text

    assert types_in(train_until(values, 2)) == ("bf16", {BF16})
    assert messages.text.count("which its first start chose. That may be very slow on a CPU") == 1
    status(str(run.root), as_json=True)
    assert json.loads(capsys.readouterr().out).items() >= {"precision": "bf16", "base_dtype": "bf16"}.items()
    started(values, {"train.precision": "bf16", "model.dtype": "bf16"})  # which is what it has
    for key in ("train.precision", "model.dtype"):
        with pytest.raises(InputError, match=f"{key} was 'bf16' and is 'fp32'"):
            started(values, {key: "fp32"})

    started(values)
    for name, weights_only in (("fork", False), ("weights", True)):
        with exporting_here():
            assert types_in(started(fork(run, name, "last", {}, weights_only).to_dict())) == ("bf16", {BF16})
    with Trainer(load_experiment(values, BRIEF), overwrite=True) as trainer:
        trainer.fit()
    assert types_in(trainer) == ("fp32", {FP32}) and run.record().build.precision == "fp32"
    [row, _] = compare_runs({"run": run, "fork": folder_of(tmp_path / "fork")})
    assert row["keys"].items() >= {"train.precision": "fp32", "model.dtype": "fp32"}.items()


@pytest.mark.parametrize("precision", [None, pytest.param("bf16", marks=long)])
def test_a_run_of_the_last_release_keeps_its_precision_and_its_fp32_base_on_a_gpu(tmp_path, precision):
    for name in ("data", "bases", "lora-tied"):
        shutil.copytree(RELEASE / name, tmp_path / name)
    file, record = shutil.copy(RELEASE / "lora-tied.yaml", tmp_path), tmp_path / "lora-tied/run.json"
    if precision:
        record.write_text(record.read_text().replace('"fp32"', f'"{precision}"'))
    with simulated_gpu():
        for step in (5, 6):  # the second start reads the record that the first has stored
            trainer = train_until(file, step, {"train.precision": precision} if precision else {})
            assert types_in(trainer) == (precision or "fp32", {FP32}) and trainer.task.context.device.type == "cuda"
    assert [row["step"] for row in history(tmp_path / "lora-tied", "train")] == [1, 2, 3, 4, 5, 6]


def precision_when_only_the_first_rank_has_bf16(values):
    with mock.patch("train_entry.training.starting.load.has_bf16", lambda _: torch.distributed.get_rank() == 0):
        return types_in(started(values))


@long
def test_ranks_whose_devices_differ_take_what_suits_all(make):
    found = on_ranks(2, precision_when_only_the_first_rank_has_bf16, make("classification_with_lora"))
    assert found == [("fp32", {FP32})] * 2


def simulating(**hardware):
    """Returns the variables that give a pod one simulated GPU."""
    with simulated_gpu(count=1, **hardware):
        return dict(os.environ)


@long
def test_the_pods_of_a_job_keep_one_precision_whatever_their_gpus(tmp_path):
    values = {"train": {"max_steps": 400}}
    with LocalJob(tmp_path / "late", 2, values, min_nodes=1) as job:
        job.start(0, **simulating())
        job.training(0)
        job.start(1, **simulating(**T4))
        job.training()
        job.pods[0].kill()
        job.training(1)
        assert job.finish() == [0] and job.run.record().build.precision == "bf16"
        assert "(cuda, bf16)" in job.pods[1].log and "very slow on the Tesla T4" in job.pods[0].log

    with LocalJob(tmp_path / "together", 2, values) as job:
        job.start(0, **simulating())
        job.start(1, **simulating(**T4))
        job.training()
        assert job.finish() == [0, 0] and job.run.record().build.precision == "fp32"
        assert "processes: 2 (cuda, fp32)" in job.pods[0].log + job.pods[1].log


def check_evaluate_repeats_validation(values):
    run = values["output"]
    with simulated_gpu():
        train(values, BRIEF | {"checkpoint.model_dtype": "bf16"})
        [scores] = printed("evaluate", run, overrides={})
        assert values["task"] == "masked_lm" or printed("predict", run, overrides={}, split="val")
    expected = scores_at_best(run)
    assert scores == pytest.approx({key: expected[key] for key in scores}, rel=1e-6)


def scores_at_best(run):
    best = folder_of(run).status().best.step
    [row] = (row for row in history(run, "val") if row["step"] == best)
    return row


@pytest.mark.parametrize("name", [name if name == "causal_lm" else pytest.param(name, marks=long) for name in CASES])
def test_evaluate_gives_the_validations_scores_from_a_model_stored_in_bf16(make, tmp_path, name):
    check_evaluate_repeats_validation(make(name))


@long
@pytest.mark.parametrize("name", ["classification", "classification_with_lora", "probe"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_trains_with_the_defaults_of_a_gpu(tmp_path, name, architecture):
    check_evaluate_repeats_validation(case(name, tmp_path, save_model(tmp_path / "model", architecture)))


def loaded(run, scratch, overrides=None, model=None):
    """Returns the precision of `evaluate`, and the types of the matrices in its model's linear layers."""
    shutil.rmtree(scratch, ignore_errors=True)
    found = find_model(ModelRequest(run=str(run), overrides=overrides or {}, model=model), scratch, labelled=False)
    evaluator = LoadedModel(found, Location(str(scratch / "cache")), None).evaluator
    layers = [each for name, each in evaluator._model.named_modules() if name.endswith(("query", "query.base_layer"))]
    return evaluator._context.precision, {layer.weight.dtype for layer in layers}


@pytest.mark.parametrize("name", ["classification", pytest.param("classification_with_lora", marks=long)])
def test_a_bf16_model_is_used_in_fp32_where_bf16_is_slow(make, tmp_path, name, messages):
    values, run, scratch = make(name), tmp_path / "run", tmp_path / "scratch"
    with simulated_gpu():
        train(values, BRIEF)
        assert loaded(run, scratch) == ("bf16", {BF16}) and "Notice" not in messages.text
        assert loaded(run, scratch, {"train.precision": "fp32"}) == ("fp32", {FP32})
    with simulated_gpu(**T4):
        assert loaded(run, scratch) == ("fp32", {FP32})
    assert loaded(run, scratch) == ("fp32", {FP32})
    assert messages.text.count("very slow in bf16, so it computes in fp32") == 2
    assert loaded(run, scratch, {"train.precision": "bf16"}) == ("bf16", {BF16})


@long
def test_a_model_of_a_cpu_run_keeps_its_precision_anywhere_and_any_other_follows_the_device(make, tmp_path):
    values, scratch = make(), tmp_path / "scratch"
    train(values, BRIEF | {"train.precision": "bf16", "output": tmp_path / "half"})
    assert printed("evaluate", tmp_path / "half")[0]["loss"] == scores_at_best(tmp_path / "half")["loss"]
    train(values, BRIEF)
    file, foreign = tmp_path / "run/experiment.yaml", shutil.copytree(tmp_path / "run/model", tmp_path / "foreign")
    (foreign / "podtrain.json").unlink()
    assert loaded(file, scratch, model=str(foreign)) == ("fp32", {FP32})
    with simulated_gpu():
        assert loaded(tmp_path / "run", scratch) == ("fp32", {FP32})
        assert loaded(file, scratch, model=str(tmp_path / "run/model")) == ("fp32", {FP32})
        assert loaded(file, scratch, model=str(foreign)) == ("bf16", {BF16})


def stored_types(output):
    return {name: tensor.dtype for name, tensor in load_file(weights_file(output).path).items()}


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=long)])
def test_only_a_large_model_of_a_bf16_run_is_stored_with_bf16_matrices(make, tmp_path, processes):
    values = make("causal_lm") | {"train": {"max_steps": 3, "precision": "bf16", "shard": "all"}}
    on_ranks(2, train_as_large, values) if processes == 2 else train_as_large(values)
    types = stored_types(tmp_path / "run")
    assert {dtype for name, dtype in types.items() if "proj" in name} == {BF16}
    assert {dtype for name, dtype in types.items() if "norm" in name or "embed" in name} == {FP32}
    with exporting_here(), mock.patch("train_entry.runs.build_settings.LARGE_MODEL", 100):
        weights = fork(folder_of(tmp_path / "run"), "fork", "last", {}, weights_only=True).train.init_from
    assert {each.dtype for each in load_file(weights.path / "model.safetensors").values()} == {FP32}

    train(values, {"output": tmp_path / "small"})
    train_as_large(values, {"output": tmp_path / "fp32", "train.precision": "fp32"})
    assert {*stored_types(tmp_path / "small").values(), *stored_types(tmp_path / "fp32").values()} == {FP32}


def train_as_large(values, overrides=None):
    with mock.patch("train_entry.runs.build_settings.LARGE_MODEL", 100):
        train(values, overrides)


@pytest.mark.parametrize("name", ["probe", pytest.param("distillation", marks=long)])
def test_a_frozen_encoder_and_a_teacher_follow_the_precision_and_share_no_cache_across_it(make, tmp_path, name):
    def outputs(run, keys):
        trainer = started(values, keys | {"output": tmp_path / run, "data.cache": tmp_path / "cache"})
        if name == "distillation":
            return teacher_logits(trainer).numpy()
        return encoded(trainer, "val").table["features"].take(np.arange(7))

    values = make(name)
    full, half = outputs("full", {}), outputs("half", {"train.precision": "bf16"})
    assert half.dtype == np.float32 and 0 < np.abs(half - full).max() < 0.05 * np.abs(full).max()
    assert np.array_equal(outputs("kept", {"train.precision": "bf16", "model.dtype": "fp32"}), full)


def test_a_sweep_keeps_the_precision_of_its_first_trial(tmp_path, monkeypatch):
    def sweep(seeds):
        sweeper = Sweeper(lambda more: load_experiment(values | {"sweep": {"seeds": seeds}}, more))
        sweeper.run(InProcess())
        return [folder_of(row["output"]).record().build.precision for row in sweeper.ranking()]

    monkeypatch.setattr("launcher.actions.sweeping.sweep.POLL_SECONDS", 0)
    (table := tmp_path / "line.csv").write_text("x,y\n" + "".join(f"{n / 8},{n / 4}\n" for n in range(16)))
    data = {"train": str(table), "features": "x", "targets": "y"}
    values = {"name": "a", "task": "probe", "output": str(tmp_path / "run"), "data": data, "train": {"epochs": 1}}
    assert sweep([1, 2]) == ["fp32"] * 2
    with simulated_gpu():
        assert sweep([1, 2, 3]) == ["fp32"] * 3
        with Trainer(
            load_experiment(tmp_path / "run/trials/001/experiment.yaml", {"train.precision": "auto"}), overwrite=True
        ) as by_hand:
            by_hand.fit()
    with pytest.raises(InputError, match="001 computed in bf16 and the others in fp32"):
        sweep([1, 2, 3])
