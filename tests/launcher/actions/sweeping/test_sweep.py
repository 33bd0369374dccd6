import json
import subprocess

import pytest

from launcher.actions.sweeping.search import Search, Trial
from launcher.actions.sweeping.sweep import Sweeper
from launcher.cli.sweep import sweep as sweep_verb
from tests.support.processes import PODTRAIN, eventually, podtrain, write_experiment
from tests.support.sweeps import InProcess
from tests.support.training import folder_of
from train_entry import InputError, Trainer, load_experiment
from train_entry.config.sweep import Sweep


@pytest.fixture
def sweep(make, monkeypatch):
    monkeypatch.setattr("launcher.actions.sweeping.sweep.POLL_SECONDS", 0)
    values = make("probe")

    def sweep(keys, **overrides):
        sweeper = Sweeper(lambda more: load_experiment(values | {"sweep": keys}, overrides | more))
        sweeper.run(InProcess())
        return sweeper.ranking()

    return sweep


def test_a_killed_sweep_repeats_no_finished_trial_and_outlives_a_failed_one(make, tmp_path):
    values = make("probe") | {"optimizer": {"type": "sgd"}}
    values["sweep"] = {"sampler": "grid", "space": {"optimizer.lr": [0.001, 1e20, 0.05]}}
    file, output = write_experiment(tmp_path, values), tmp_path / "run"
    first = subprocess.Popen([*PODTRAIN, "sweep", file], stderr=subprocess.DEVNULL)
    try:
        eventually(lambda: (output / "trials/001/status.json").exists())
        assert "is being swept by" in podtrain("sweep", file, code=2).stderr
    finally:
        first.kill()
        first.wait()

    ranking = json.loads(podtrain("sweep", file, "--json").stdout)
    assert [(row["trial"], row["state"]) for row in ranking] == [(2, "succeeded"), (0, "succeeded"), (1, "failed")]
    assert "not finite" in ranking[2]["reason"]
    assert [folder_of(row["output"]).status().attempts for row in ranking] == [1, 1, 1]
    assert podtrain("sweep", file).stdout.split()[:6] == ["trial", "state", "loss", "optimizer.lr", "2", "succeeded"]
    best = Trainer(output / "best.yaml")
    best.fit()
    assert folder_of(best.experiment.output).status().best.value == ranking[0]["score"]


def test_editing_the_file_changes_no_later_trial(make, tmp_path, monkeypatch):
    values = make("probe") | {"sweep": {"space": {"optimizer.lr": [0.01, 0.02]}}}
    file = write_experiment(tmp_path, values)

    def edit_then_run(*arguments):
        write_experiment(tmp_path, values | {"seed": 99})
        return InProcess()

    monkeypatch.setattr("launcher.actions.sweeping.runners.LocalRunner", edit_then_run)
    sweep_verb(str(file))
    assert (
        load_experiment(tmp_path / "run/best.yaml").seed
        == folder_of(tmp_path / "run/trials/001").record().identity["seed"]
        == 3
    )


def test_probe_trials_pay_for_the_language_model_once(sweep, make, tmp_path, messages):
    space = {
        "model.layer": [0, 1, 2],
        "model.pooling": ["mean", "cls"],
        "model.type": ["single_linear", "double_linear"],
    }
    ranking = sweep({"space": space, "sampler": "grid", "parallel": 3})
    assert len({json.dumps(row["keys"]) for row in ranking}) == 12
    assert messages.text.count("Embedding") == 2  # the training and the validation texts
    Trainer(load_experiment(make("probe"), ranking[0]["keys"] | {"output": tmp_path / "alone"})).fit()
    assert folder_of(tmp_path / "alone").status().best.value == ranking[0]["score"]


def test_a_poor_trial_is_pruned_and_a_sweep_can_be_extended_but_not_changed(sweep):
    keys = {"space": {"optimizer.lr": [0.02, 0.03, 0.04, 1e-6]}, "sampler": "grid", "prune": True}
    assert len(sweep(keys | {"trials": 3})) == 3
    last = sweep(keys)[-1]
    assert (last["trial"], last["state"], folder_of(last["output"]).status().step) == (3, "pruned", 3)
    with pytest.raises(InputError, match="differs in seed"):
        sweep(keys, seed=1)


def test_no_combination_is_tried_twice_and_a_layer_too_deep_fails_only_its_trial(make):
    search, trials = Search(Sweep(space={"x": [1, 2, 3]}), "min", 0), []
    while search.wants_more(trials):
        trials.append(search.next_trial(trials))
    assert sorted(search.values(trial)["x"] for trial in trials) == [1, 2, 3]
    assert Trainer(load_experiment(make("probe"), {"model.also_cache": [{"layer": 99}]})).fit().step == 9


def test_swept_paths_are_relative_to_the_file(make, tmp_path):
    file = write_experiment(tmp_path, make("probe") | {"sweep": {"space": {"data.train": ["b.csv"]}}})
    assert load_experiment(file, {"data.train": "b.csv", "sweep": None}).data.train.url == str(tmp_path / "b.csv")


def test_tpe_homes_in_where_random_search_does_not():
    def distances(sampler):
        search, trials = Search(Sweep(space={"x": {"min": 0, "max": 1.0}}, sampler=sampler), "min", 0), []
        for _ in range(40):
            trial = search.next_trial(trials)
            assert trial == search.next_trial(trials)
            trials.append(
                Trial(number=trial.number, draws=trial.draws, state="succeeded", scores=[abs(trial.draws["x"] - 0.2)])
            )
        return sorted(trial.scores[0] for trial in trials[20:])[10]

    assert distances("tpe") < distances("random") / 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"space": {"optimizer.lrr": [1]}}, r"sweep\.space: optimizer\.lrr: unknown key"),
        ({"space": {"train.epochs": {"min": 0.5, "max": 3}}}, r"sweep\.space: train\.epochs: expected a whole number"),
        ({"space": {"seed": {"min": 0, "max": 3}}, "sampler": "grid"}, "a grid needs a list"),
        ({"space": {"optimizer.lr": {"min": 0, "max": 3, "log": True}}}, "above 0 on a log scale"),
        ({"space": {"validation.metric": ["r2"]}}, "the same in every trial"),
    ],
)
def test_a_mistake_in_the_space_starts_nothing(sweep, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        sweep(keys)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", [["--cluster", "--procs", 2], ["--namespace", "nlp"]])
def test_flags_that_would_do_nothing_are_refused(flags):
    assert "--cluster" in podtrain("sweep", "e.yaml", *flags, code=2).stderr


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_whole_number_ranges_and_repeated_choices_give_no_trial_twice(sweep, sampler):
    space = {"train.epochs": {"min": 1, "max": 2}, "seed": [1, 1, 2]}
    ranking = sweep({"space": space, "sampler": sampler, "trials": 6})
    assert sorted(tuple(row["keys"].values()) for row in ranking) == [(1, 1), (1, 2), (2, 1), (2, 2)]


def test_a_key_that_did_not_exist_when_the_sweep_began_may_have_its_default(sweep, tmp_path):
    keys = {"space": {"seed": [1, 2]}}
    sweep(keys | {"trials": 1})
    record = json.loads((tmp_path / "run/sweep.json").read_text())
    del record["base"]["identity"]["train.shuffle"]
    (tmp_path / "run/sweep.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"differs in train\.shuffle"):
        sweep(keys, **{"train.shuffle": False})
    assert [row["state"] for row in sweep(keys)] == ["succeeded", "succeeded"]
