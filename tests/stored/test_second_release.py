"""What release 0.2.0 (commit 1dbe770) left half done goes on as it would have there. Never change `format-2/release/`.

Its runs were stopped at step 4 of 9, and `losses.json` has the losses that the release gave when left to finish.
`parent/` is a finished run with two forks, and `submitted/` has the marks of a submission, but its job never ran.
`sweep/` was stopped in its fifth trial of six, and the prediction lost one of its two processes.
The models in `bases/` have random weights, and `bases/t5` has a head of its own, as Flan-T5 has.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from launcher.actions.sweeping.sweep import Sweeper
from tests.support.inference import printed
from tests.support.models.lora import downloaded, logits_of
from tests.support.processes import podtrain
from tests.support.sweeps import InProcess
from tests.support.training import folder_of, history, train
from train_entry import load_experiment
from train_entry.supervision.limits import submission_start

RELEASE = Path(__file__).parent / "format-2/release"
FIRST_PLACE = "/srv/example"
"""The folder in which the samples were made, which their records name."""
LOSSES = json.loads((RELEASE / "losses.json").read_text())
WITHOUT_DROPOUT = json.loads((RELEASE.parent / "losses-without-dropout.json").read_text())
"""The losses that the release gave when it resumed those runs in eval mode. Dropout's masks differ between releases."""
ADAPTERS = ["lora-tied", "lora-untied", "lora-t5"]
WHOLE_MODELS = ["chats", "exact", "experts", "sharded", "seq2seq", "regression", "multi-label"]


@pytest.fixture
def copy_of(tmp_path):
    """Copies some of the samples, with the data and the experiments. Returns the folder that holds them."""

    def copy(*names):
        for name in ("data", *names):
            shutil.copytree(RELEASE / name, tmp_path / name)
        for file in RELEASE.glob("*.yaml"):
            shutil.copy(file, tmp_path)
        return tmp_path

    return copy


def losses_of(run):
    return [row["loss"] for row in history(run)]


def rows_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def check_resumes(experiment, run, messages, expected=LOSSES):
    assert losses_of(run) == LOSSES[run.name][:5]
    train(experiment)
    assert "Resuming from step 4" in messages.text
    assert messages.text.count("another version of podtrain stored this checkpoint") == 1
    assert losses_of(run) == pytest.approx(expected[run.name], rel=1e-4)
    assert folder_of(run).status().state == "succeeded"


@pytest.mark.parametrize("name", WHOLE_MODELS + ADAPTERS)
def test_a_stopped_run_resumes_to_the_losses_of_the_release(name, copy_of, messages, monkeypatch):
    set_mode = torch.nn.Module.train
    monkeypatch.setattr(torch.nn.Module, "train", lambda module, mode=True: set_mode(module, False))
    root = copy_of(name, "bases")
    status = folder_of(root / name).status()
    assert (status.state, status.step, status.best.step) == ("stopped", 4, 3)
    check_resumes(root / f"{name}.yaml", root / name, messages, WITHOUT_DROPOUT)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("chats", "chats-val.jsonl"),
        ("seq2seq", "table-val.csv"),
        ("regression", "table-val.csv"),
        ("multi-label", "table-val.csv"),
        ("lora-tied", "chats-val.jsonl"),
        ("lora-untied", "alpaca-val.jsonl"),
        ("lora-t5", "table-val.csv"),
    ],
)
def test_a_stored_model_has_the_validation_loss_of_its_step(name, data, copy_of):
    root = copy_of(name)
    (scores,) = printed("evaluate", root / name / "model", root / "data" / data)
    assert scores["loss"] == pytest.approx(LOSSES[name][3], rel=1e-4)


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merged_adapter_with_added_tokens_gives_the_logits_that_it_had_in_training(name, copy_of):
    root, expected = copy_of(name), load_file(RELEASE / "logits.safetensors")
    merged = downloaded(root / name, root / "merged", merge=True)
    auto = transformers.AutoModelForSeq2SeqLM if name == "lora-t5" else transformers.AutoModelForCausalLM
    ids = transformers.AutoTokenizer.from_pretrained(merged)("the pond barn")["input_ids"]
    assert ids == expected[f"{name}.ids"].tolist()
    logits = logits_of(auto.from_pretrained(merged), ids)[0]
    torch.testing.assert_close(logits, expected[f"{name}.logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["fork", "weights-fork"])
def test_a_fork_resumes_from_its_own_experiment_without_its_parent(name, copy_of, messages):
    root = copy_of(name)
    (root / "moved.yaml").write_text((root / name / "experiment.yaml").read_text().replace(FIRST_PLACE, str(root)))
    check_resumes(root / "moved.yaml", root / name, messages)


def test_an_earlier_checkpoint_of_a_finished_run_gives_the_model_that_the_release_took_from_it(copy_of):
    root = copy_of("parent")
    status = folder_of(root / "parent").status()
    assert (status.state, status.step, status.best.step) == ("succeeded", 9, 9)
    file = root / "parent/experiment.yaml"
    file.write_text(file.read_text().replace(FIRST_PLACE, str(root)))
    weights = load_file(downloaded(root / "parent", root / "step-4", step=4) / "model.safetensors")
    expected = load_file(RELEASE / "weights-fork/inputs/step-00000004/model.safetensors")
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_a_submitted_run_keeps_its_owner_its_guard_and_its_clock(copy_of, messages):
    root = copy_of("submitted")
    run, clock = folder_of(root / "submitted"), json.loads((root / "submitted/clock.json").read_text())
    status, reset = run.status(), run.attempts.read_reset()
    assert (status.state, status.owner, str(status.job)) == ("pending", "ada", "PyTorchJob/research/submitted")
    assert reset.is_guarded and load_experiment(reset.experiment).cluster_config.deadline_seconds == 3600
    assert submission_start(run, "uid-1") == clock["started"]
    check_resumes(root / "submitted.yaml", root / "submitted", messages)
    assert run.status().owner == "ada"


def test_a_half_done_sweep_with_variants_and_seeds_goes_on_to_the_ranking_of_the_release(copy_of, messages):
    root = copy_of("sweep")
    sweeper = Sweeper(lambda overrides: load_experiment(root / "sweep.yaml", overrides))
    sweeper.run(InProcess())
    for row, expected in zip(sweeper.ranking(), json.loads((RELEASE / "ranking.json").read_text()), strict=True):
        assert {key: row[key] for key in expected} == expected | {"score": pytest.approx(expected["score"], rel=1e-4)}
    attempts = [folder_of(root / f"sweep/trials/00{number}").status().attempts for number in range(6)]
    assert attempts == [1, 1, 1, 1, 2, 1] and "Resuming from step 4" in messages.text


def test_a_half_done_prediction_goes_on_to_the_output_of_the_release(copy_of):
    root = copy_of("multi-label", "predictions.jsonl.parts")
    output = root / "predictions.jsonl"
    podtrain("predict", root / "multi-label", "--data", root / "data/unlabelled.csv", "--output", output)
    for row, expected in zip(rows_of(output), rows_of(RELEASE / "whole-predictions.jsonl"), strict=True):
        assert row == expected | {"probabilities": pytest.approx(expected["probabilities"], rel=1e-4)}
    assert not (root / "predictions.jsonl.parts").exists()
