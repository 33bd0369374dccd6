"""A best score that earlier rules gave is not compared with scores by today's."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from launcher.actions.comparing.settings import settings_of_sweep
from launcher.actions.sweeping.sweep import Sweeper
from tests.support.models.chat_templates import OWN_TEMPLATES, ROWS, tokenizer_for
from tests.support.models.language_models import tiny_language_model
from tests.support.sweeps import InProcess
from tests.support.training import fit, folder_of, stop_at
from train_entry import InputError, load_experiment
from train_entry.commands.inference import score_runs
from train_entry.pod_contract import VERSION
from train_entry.runs.attempts import Owner
from train_entry.runs.old_records import has_outdated_scores
from train_entry.runs.starting.restarts import request_restart
from train_entry.storage import Location
from train_entry.training.evaluation.scoring import Evaluator
from train_entry.training.progress import LoopState

STORED = Path(__file__).parent


def values_for(tmp_path, template, metric):
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROWS["answer"]))
    model = tiny_language_model(tmp_path / "model", tokenizer=tokenizer_for(OWN_TEMPLATES[template]))
    return {
        "name": "e",
        "task": "causal_lm",
        "output": str(tmp_path / "run"),
        "model": {"pretrained": str(model), "generation": {"max_new_tokens": 1}},
        "data": dict.fromkeys(("train", "val"), str(tmp_path / "rows.jsonl")),
        "train": {"max_steps": 4, "batch_size": 1, "device": "cpu"},
        "optimizer": {"lr": 1e-30},  # so that no later validation is better than the first
        "validation": {"every_steps": 1, "metric": metric, "examples": 0},
    }


@contextlib.contextmanager
def storing_no_version(monkeypatch):
    """A stand-in for release 0.2.0, whose checkpoints name no version."""
    to_stored = LoopState.to_stored
    with monkeypatch.context() as patch:
        patch.setattr(
            LoopState,
            "to_stored",
            lambda state: {key: value for key, value in to_stored(state).items() if key != "version"},
        )
        yield


def test_a_run_forgets_an_outdated_best_score_once(tmp_path, monkeypatch, messages):
    values = values_for(tmp_path, "blocks", "exact_match")
    with storing_no_version(monkeypatch):
        stop_at(values, 2)
    earlier = (tmp_path / "run/model/model.safetensors").read_bytes()
    stop_at(values, 3)
    fit(values)
    assert folder_of(tmp_path / "run").status().best.step == 2
    assert messages.text.count("cannot be compared with later ones") == 1
    assert messages.text.count("another version of podtrain stored this checkpoint") == 1
    assert (tmp_path / "run/model-of-step-1/model.safetensors").read_bytes() == earlier


@pytest.mark.parametrize(
    ("run", "task", "metric", "is_outdated"),
    [
        ("chats", "causal_lm", "loss", True),
        ("chats", "mine:ChatTask", "loss", True),
        ("seq2seq", "seq2seq", "train_bleu", True),
        ("seq2seq", "seq2seq", "loss", False),
        ("regression", "regression", "loss", False),
    ],
)
def test_only_the_scores_of_chats_and_generations_are_outdated(run, task, metric, is_outdated):
    progress = folder_of(STORED / "format-2/release" / run).checkpoints.newest().state["progress"]
    progress["best"]["metric"] = metric
    assert has_outdated_scores(progress, task) == is_outdated
    assert not has_outdated_scores(progress | {"version": VERSION}, task)


def test_going_back_keeps_the_best_model_of_that_step(tmp_path, monkeypatch):
    values = values_for(tmp_path, "opens reasoning", "loss")
    values |= {"optimizer": {"lr": 0.01}, "checkpoint": {"every_steps": 1, "keep": 9}}
    with storing_no_version(monkeypatch):
        fit(values)
    run = folder_of(values["output"])
    then = run.checkpoints.committed()[2].model
    assert then.step == 2 < run.models.current().step
    request_restart(run, Owner.this_process(), overwrite=False, from_step=2)
    with monkeypatch.context() as patch:  # only `podtrain run` has the flag, and this process is to carry it out
        patch.setattr("train_entry.training.starting.session.restarting", lambda *_: contextlib.nullcontext())
        fit(values)
    assert then.files["model.safetensors"].matches(run.root / "model-of-step-2/model.safetensors")


def sweep(values):
    sweeper = Sweeper(lambda overrides: load_experiment(values, overrides))
    sweeper.run(InProcess())
    return [row["state"] for row in sweeper.ranking()]


def half_done_sweep(tmp_path, monkeypatch, metric, factor):
    """Stores one of two trials, under a stand-in for release 0.2.0 whose scores are `factor` times today's."""
    monkeypatch.setattr("launcher.actions.sweeping.sweep.POLL_SECONDS", 0)
    values = values_for(tmp_path, "blocks", metric) | {"sweep": {"seeds": [1]}}
    values["train"]["max_steps"] = 1
    values["validation"]["on_train"] = metric.startswith("train_")
    scores = Evaluator.scores
    with storing_no_version(monkeypatch), monkeypatch.context() as patch:
        patch.setattr(Evaluator, "scores", lambda *given: {key: factor * x for key, x in scores(*given).items()})
        sweep(values)
    for file in tmp_path.glob("run/**/*.json"):
        if file.name in ("run.json", "sweep.json"):
            file.write_text(file.read_text().replace(f'"{VERSION}"', '"0.2.0"'))
    return values | {"sweep": {"seeds": [1, 2]}}


@pytest.mark.parametrize("metric", ["loss", pytest.param("train_loss", marks=pytest.mark.long)])
def test_a_sweep_goes_on_if_an_earlier_trial_still_gets_its_score(tmp_path, monkeypatch, metric):
    values = half_done_sweep(tmp_path, monkeypatch, metric, 1)
    scored = []
    monkeypatch.setattr(
        "launcher.actions.sweeping.comparability.score_runs",
        lambda *given: scored.append(given[0][0].root) or score_runs(*given),
    )
    assert sweep(values) == ["succeeded"] * 2
    assert [len(setting.runs) for setting in settings_of_sweep(Location(values["output"]))] == [2]
    assert scored == [Location(values["output"]) / "trials/000"]


@pytest.mark.long
def test_a_sweep_does_not_rank_scores_of_two_rules_together(tmp_path, monkeypatch):
    values = half_done_sweep(tmp_path, monkeypatch, "loss", 1.001)
    for _ in range(2):  # when the trial ends, and when the sweep is given again
        with pytest.raises(InputError, match=r"trained \S*trials/000, so the scores cannot be compared"):
            sweep(values)
    with pytest.raises(InputError, match="cannot be compared"):
        settings_of_sweep(Location(values["output"]))
    shutil.rmtree(tmp_path / "run/trials/000")
    assert sweep(values) == ["succeeded"] * 2


def test_a_stored_manifest_that_names_its_version_and_has_no_pieces_opens():
    manifest = folder_of(STORED / "format-3/unsharded").checkpoints.newest()
    assert (manifest.format, manifest.files, manifest.shapes) == (3, [manifest.tensors], {})
    state = LoopState.from_stored(stored := manifest.state["progress"])
    assert LoopState.can_read(stored) and state.progress.version == "0.3.0" and state.selection.best["step"] == 2
    assert state.progress.token_budget == 20480
