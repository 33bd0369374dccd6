"""`validation.scorers` in runs: what they get, the metric that they give, and where they are imported."""

import functools
import json
import math
import shutil
import statistics
import sys
from fractions import Fraction

import pytest
from safetensors.numpy import load_file

from launcher import render
from launcher.actions.sweeping.sweep import Sweeper
from tests.support.models.chat_templates import tokenizer_for, trl_templates
from tests.support.models.language_models import tiny_language_model
from tests.support.processes import on_ranks, podtrain, write_experiment
from tests.support.sweeps import InProcess
from tests.support.tasks import own_scorers
from tests.support.tasks.decoders import chat, decoder, experiment  # noqa: F401
from tests.support.training import folder_of, history, outcome_of, stop_at, train
from train_entry import InputError, Trainer, load_experiment
from train_entry.commands.models import ModelRequest, find_model
from train_entry.config.loop import Validation
from train_entry.config.optimization import Schedule
from train_entry.errors import PodtrainError
from train_entry.models.generation.generate import Generated
from train_entry.optim.schedules import LearningRate
from train_entry.tasks.language.generation import TextGenerator
from train_entry.training.evaluation.selection import ModelSelection

long = pytest.mark.long
CONSTANT = "def score(completions):\n    return [{}] * len(completions)\n"


def scorers(*names, **keys):
    return {"validation": {"scorers": {name: f"{own_scorers.__name__}:{name}" for name in names}, "examples": 0} | keys}


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the module `my_scorers` beside the experiment file, as a new process would find it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PODTRAIN_CODE_PATH", "")

    def write(source):
        sys.modules.pop("my_scorers", None)
        (tmp_path / "my_scorers.py").write_text(source)

    yield write
    sys.modules.pop("my_scorers", None)


def test_chats_come_as_messages_and_prompts_as_texts_beside_raw_text(experiment):  # noqa: F811
    rows = [
        {"text": "a document that takes several rows " * 9},
        {"messages": chat("hi", "ho", "and?", "no"), "level": 3},
        {"prompt": "2+2=", "completion": "4"},
    ]
    values = experiment(rows, max_length=96) | scorers("recorded")
    with Trainer(load_experiment(values, {"model.generation.max_new_tokens": 3})) as trainer:
        own_scorers.seen.clear()
        assert trainer.evaluate()["recorded"] == 1
        (seen,) = own_scorers.seen
        order = sorted(range(2), key=lambda index: isinstance(seen["prompts"][index], str))
        got = {name: [each[index] for index in order] for name, each in seen.items() if isinstance(each, list)}
        (predicted,) = trainer.predict([chat("hi", "ho", "and?")])
    assert got["prompts"] == [chat("hi", "ho", "and?"), "2+2="]
    assert got["references"] == [[{"role": "assistant", "content": "no"}], "4"]
    assert got["completions"][0] == [{"role": "assistant", "content": predicted["prediction"]}]
    assert isinstance(got["completions"][1], str)
    assert (got["level"], list(map(len, got["completion_ids"]))) == ([3, None], [3, 3])


@long
def test_the_reward_functions_of_trl_work_unchanged(experiment, module, monkeypatch):  # noqa: F811
    rewards = pytest.importorskip("trl.rewards")
    texts = {0: "<think>\nhm\n</think>\nyes", 1: "yes yes yes yes", 2: "<think>never ends"}
    module(
        "from trl import rewards\n"
        "overlong = rewards.get_soft_overlong_punishment(20, 10)\nrepeats = rewards.get_repetition_penalty_reward(2)\n"
    )
    named = {"think": "trl.rewards:think_format_reward", "long": "my_scorers:overlong", "again": "my_scorers:repeats"}
    values = experiment([{"messages": chat(f"question {row}", "yes")} for row in texts])
    monkeypatch.chdir(folder_of(values["output"]).root.path.parent)
    with Trainer(load_experiment(values, {"validation.scorers": named})) as trainer:
        ids = {row: trainer.task.tokenizer.encode(text, add_special_tokens=False) for row, text in texts.items()}
        monkeypatch.setattr(TextGenerator, "generate", lambda _, each: [Generated(ids[r], "length") for r in each.rows])
        scores = trainer.evaluate()
    assert scores["think"] == 1 / 3
    assert scores["long"] == statistics.mean(rewards.get_soft_overlong_punishment(20, 10)(list(ids.values()))) < 0
    assert scores["again"] == statistics.mean(rewards.get_repetition_penalty_reward(2)(list(ids.values()))) < 0


@long
def test_a_tool_call_comes_parsed(experiment, tmp_path, monkeypatch):  # noqa: F811
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
    answer = {"role": "assistant", "content": "", "tool_calls": calls}
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    (template,) = (file.read_text() for file in trl_templates() if file.stem == "qwen3")
    model = tiny_language_model(tmp_path / "model", tokenizer=tokenizer_for(template), max_position_embeddings=2048)
    values = experiment([{"messages": [*chat("add"), answer], "tools": tools}], model)
    with Trainer(values | scorers("recorded")) as trainer:

        def perfect(_, prompts):
            return [Generated(trainer.task.tokenizer.encode(prompts.references[0], add_special_tokens=False), "stop")]

        monkeypatch.setattr(TextGenerator, "generate", perfect)
        trainer.evaluate()
    seen = own_scorers.seen[-1]
    assert (seen["completions"], seen["references"], seen["tools"]) == ([[answer]], [[answer]], [tools])


@pytest.mark.parametrize(
    ("name", "built_in"),
    [
        ("classification", "accuracy"),
        *(pytest.param(name, "accuracy", marks=long) for name in ("multi_label", "multi_label_probe")),
        pytest.param("seq2seq", "exact_match", marks=long),
    ],
)
def test_a_scorer_can_repeat_a_built_in_metric(make, name, built_in):
    keys = {"optimizer.lr": 0.01, "train.epochs": 12, "validation.every_steps": 36}
    result = Trainer(load_experiment(make(name) | scorers("is_right", on_train=True), keys)).fit()
    for split in ("", "train_"):
        assert result.metrics[f"{split}is_right"] == pytest.approx(result.metrics[split + built_in])
    assert result.metrics["train_is_right"] > 0 or name == "seq2seq"


@long
@pytest.mark.parametrize("name", ["regression", "probe", "tagging"])
def test_numbers_and_tags_come_as_predict_gives_them(make, name):
    with Trainer(make(name) | scorers("recorded")) as trainer:
        scores = trainer.evaluate()
    pairs = list(zip(own_scorers.seen[-1]["completions"], own_scorers.seen[-1]["references"], strict=True))
    if name == "tagging":
        assert statistics.mean(a == b for pair in pairs for a, b in zip(*pair, strict=True)) == scores["accuracy"]
    else:
        errors = [abs(found[column] - right[column]) for found, right in pairs for column in ("size", "reds")]
        assert statistics.mean(errors) == pytest.approx(scores["mae"], rel=1e-5)


def score_on_this_rank(values, batch_size):
    with Trainer(load_experiment(values, {"validation.batch_size": batch_size})) as trainer:
        return trainer.evaluate()["thirds"]


def test_the_metric_is_the_exact_mean_of_the_numbers_however_the_rows_are_cut(make, tmp_path):
    values = make(val=23) | scorers("thirds")
    texts = [line.split(",")[0] for line in (tmp_path / "val.csv").read_text().splitlines()[1:]]
    numbers = [Fraction(each) for each in own_scorers.thirds(texts) if each is not None]
    assert len(numbers) < len(texts)
    mean = float(sum(numbers) / len(numbers))
    assert [score_on_this_rank(values, 64), *on_ranks(2, score_on_this_rank, values, 3)] == [mean] * 3


def error_on_this_rank(values):
    with pytest.raises(PodtrainError) as raised:
        train(values)
    return str(raised.value)


@long
def test_a_scorer_that_fails_on_one_rank_stops_all_and_loses_no_step(make, tmp_path, monkeypatch):
    values = make() | scorers("fragile", metric="fragile", batch_size=2)
    unbroken = values | {"output": str(tmp_path / "unbroken")}
    on_ranks(2, train, unbroken)
    for error in on_ranks(2, failing_on_this_rank, values):
        assert "validation.scorers.fragile" in error
        assert "ZeroDivisionError: no answer" in error
    assert folder_of(values["output"]).checkpoints.newest_step() == 3
    on_ranks(2, train, values)
    assert outcome_of(values["output"]) == outcome_of(unbroken["output"])


def failing_on_this_rank(values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCORER_FAILS", "1")
        return error_on_this_rank(values)


def test_a_scorer_is_tried_before_the_first_step(make, messages):
    with pytest.raises(InputError, match="None for the reference of every row, so it cannot choose the best model"):
        Trainer(make() | scorers("nothing", metric="nothing"))
    with Trainer(make() | scorers("nothing")) as trainer:
        assert math.isnan(trainer.evaluate()["nothing"])
    assert "validation.scorers.nothing returned None for every row" in messages.text


@pytest.mark.parametrize(
    ("name", "named", "message"),
    [
        ("classification", {"accuracy": "math:sqrt"}, "is a built-in name"),
        ("classification", {"step": "math:sqrt"}, "is a built-in name"),
        ("classification", {"a/b": "math:sqrt"}, "cannot name a metric"),
        ("classification", {"train_a": "math:sqrt"}, "cannot name a metric"),
        ("classification", {"a": "scorers.py"}, "expected module:function"),
        ("classification", {"a": "absent:score"}, "validation.scorers.a: cannot import .* beside the experiment file"),
        ("masked_lm", {"a": "math:sqrt"}, "gives no answer for each row"),
    ],
)
def test_loading_refuses(make, name, named, message):
    with pytest.raises(InputError, match=message):
        load_experiment(make(name), {"validation.scorers": named})


def test_a_tie_goes_to_the_lower_loss_and_uses_up_patience():
    selection, rate = ModelSelection(), LearningRate(Schedule(), 0.1, 0, 100, None)
    config, scores = Validation(metric="f1", mode="max", patience=4), [(0.5, 3), (0.5, 2), (0.5, 2), (0.4, 1), (0.5, 1)]
    chosen = [selection.observe(config, rate, step, *each) for step, each in enumerate(scores)]
    assert chosen == [True, True, False, False, True]
    assert selection.ended_early == "no new best f1 in 4 validations"


def test_a_changed_scorer_chooses_the_best_model_anew_and_only_scoring_imports_it(make, module, tmp_path, messages):
    module(CONSTANT.format(0.9))
    keys = {"scorers": {"mine": "my_scorers:score"}, "metric": "mine"}
    file, run = write_experiment(tmp_path, make() | {"validation": keys}), folder_of(tmp_path / "run")
    stop_at(file, 4)
    stop_at(file, 5)
    assert "has changed" not in messages.text
    module(CONSTANT.format(0.25))
    train(file)
    assert load_file(tmp_path / "run/model-of-step-3/model.safetensors")
    later = history(tmp_path / "run", "val")[1:]
    assert (run.status().best.value, run.status().best.step) == (0.25, min(later, key=lambda row: row["loss"])["step"])

    module("raise SystemError('imported')")
    for number, (folder, labelled) in enumerate([("run", False), ("run/model", True), ("run", True)]):
        assert "imported" not in messages.text
        found = find_model(ModelRequest(run=str(tmp_path / folder)), tmp_path / str(number), labelled)
        assert not found.experiment.validation.scorers
    assert "The scores lack mine" in messages.text


def test_a_sweep_ranks_a_tie_by_the_loss_and_warns_of_a_changed_scorer(make, module, tmp_path, messages, monkeypatch):
    monkeypatch.setattr("launcher.actions.sweeping.sweep.POLL_SECONDS", 0)
    keys = {"scorers": {"mine": "my_scorers:score"}, "metric": "mine"}
    space = {"sampler": "grid", "space": {"optimizer.lr": [1e-6, 0.01]}}
    file = write_experiment(tmp_path, make("probe") | {"validation": keys, "sweep": space})
    for source in (CONSTANT.format(1), CONSTANT.format(1.0)):
        assert "changed between trials" not in messages.text
        module(source)
        shutil.rmtree(tmp_path / "run/trials/000", ignore_errors=True)
        sweeper = Sweeper(functools.partial(load_experiment, file))
        sweeper.run(InProcess())
        assert [(row["trial"], row["score"]) for row in sweeper.ranking()] == [(1, 1), (0, 1)]
    assert "changed between trials" in messages.text


def test_a_job_that_would_lack_the_module_gets_a_warning(make, module, tmp_path, messages):
    module("raise SystemError('imported')")
    file = write_experiment(tmp_path, make() | {"validation": {"scorers": {"mine": "my_scorers:score"}}})
    render(file, {"cluster.code": str(tmp_path)})
    assert "validation.scorers" not in messages.text
    render(file)
    assert f"validation.scorers: pods will not see {tmp_path}/my_scorers.py" in messages.text


@long
def test_a_checkpoint_without_the_best_loss_still_decides_a_tie(make, monkeypatch):
    values = make() | scorers("recorded", metric="recorded")
    with monkeypatch.context() as patch:
        patch.setattr(ModelSelection, "best_loss", property(lambda _: None, lambda *_: None))
        stop_at(values, 4)
    train(values)
    best = min(history(values["output"], "val"), key=lambda row: row["loss"])
    assert folder_of(values["output"]).status().best.step == best["step"] > 3


@long
def test_a_finished_run_serves_every_verb_from_another_folder(make, tmp_path):
    (tmp_path / "my_scorers.py").write_text(CONSTANT.format(0.5))
    keys = {"scorers": {"mine": "my_scorers:score"}, "metric": "mine"}
    podtrain("run", write_experiment(tmp_path, make("causal_lm") | {"validation": keys}))
    (elsewhere := tmp_path / "elsewhere").mkdir()
    assert json.loads(podtrain("evaluate", "../run", "--json", cwd=elsewhere).stdout)["mine"] == 0.5
    podtrain("fork", "../run", "longer", "--set", "train.epochs=4", cwd=elsewhere)
    assert history(tmp_path / "longer", "val")[-1]["mine"] == 0.5
    (tmp_path / "my_scorers.py").unlink()
    podtrain("predict", "../run", "--split", "val", cwd=elsewhere)
    podtrain("download", "../run", "model", "--step", "last", cwd=elsewhere)
    done = podtrain("evaluate", "../run", "--json", cwd=elsewhere)
    assert "loss" in json.loads(done.stdout)
    assert "The scores lack mine" in done.stderr
