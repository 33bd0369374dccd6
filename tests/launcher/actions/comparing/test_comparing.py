"""Sweeps over seeds and variants, and what `compare` makes of them."""

import csv
import io
import statistics
from unittest import mock

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from launcher.actions.comparing import tables
from launcher.actions.comparing.scores import score_settings, summary
from launcher.actions.comparing.settings import settings_of_sweep
from launcher.actions.sweeping.search import Search
from launcher.actions.sweeping.sweep import Sweeper
from tests.promises.test_every_task import for_tasks
from tests.support.cases import case, write_table
from tests.support.inference import printed
from tests.support.processes import podtrain
from tests.support.sweeps import InProcess
from tests.support.training import folder_of
from train_entry import InputError, Trainer, load_experiment
from train_entry.config.sweep import Sweep
from train_entry.storage import Location
from train_entry.training.evaluation.scoring import example_groups, resampled
from train_entry.training.evaluation.sources import ScoredSplit

STUDY = {
    "space": {"model.layer": [0, 2]},
    "seeds": [1, 2],
    "variants": {
        "probe": None,
        "shuffled": {"model": {"control": "shuffled_labels"}},
        "mean": {"model.control": "mean"},
    },
}


def swept(values, keys):
    sweeper = Sweeper(lambda more: load_experiment(values | {"sweep": keys}, more))
    with mock.patch("launcher.actions.sweeping.sweep.POLL_SECONDS", 0):
        sweeper.run(InProcess())
    return sweeper.ranking()


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("study")
    values = case("probe", folder, tiny())
    values["data"]["test"] = write_table(folder / "test.csv", 30, 3)
    return values, swept(values, STUDY)


def test_each_variant_runs_at_each_setting_with_each_seed_and_no_control_is_the_best(study):
    values, ranking = study
    expected = [(name, layer, seed) for name in ("probe", "shuffled") for layer in (0, 2) for seed in (1, 2)]
    found = [(row["variant"], row["keys"].get("model.layer"), row["keys"]["seed"]) for row in ranking]
    assert sorted(found, key=str) == sorted([*expected, ("mean", None, 1), ("mean", None, 2)], key=str)
    means = {
        layer: statistics.fmean(
            row["score"] for row, at in zip(ranking, found, strict=True) if at[:2] == ("probe", layer)
        )
        for layer in (0, 2)
    }
    best = load_experiment(f"{values['output']}/best.yaml")
    assert (best.model.layer, best.model.control, best.seed) == (min(means, key=means.get), None, 1)


def test_the_table_has_the_mean_and_spread_of_what_evaluate_gives(study):
    values, ranking = study
    settings = settings_of_sweep(Location(values["output"]))
    assert [setting.label for setting in settings[1::3]] == ["probe, model.layer=2", "mean"]
    rows = score_settings(settings, ["mae"], "test", "shuffled", {})
    by_seed = [[printed("evaluate", run, split="test")[0]["mae"] for run in rows[at]["runs"]] for at in (1, 3)]
    ours = rows[1]["scores"]["mae"]
    assert [ours["mean"], ours["std"]] == pytest.approx([np.mean(by_seed[0]), np.std(by_seed[0], ddof=1)], abs=1e-6)
    assert ours["difference"] == pytest.approx(np.mean(by_seed[0]) - np.mean(by_seed[1]), abs=1e-6)
    assert ours["interval"][0] < ours["difference"] < ours["interval"][1]
    assert ["difference" in row["scores"]["mae"] for row in rows] == [True, True, False, False, False]

    stored = score_settings(settings, ["loss"], "val", None, {})
    scores = {row["output"]: row["score"] for row in ranking}
    assert all(row["scores"]["loss"]["values"] == [scores[run] for run in row["runs"]] for row in stored)


def test_the_command_prints_and_draws(study, tmp_path):
    output = study[0]["output"]
    lines = podtrain("compare", output, "--plot", tmp_path / "layers.svg", "--by", "model.layer").stdout.splitlines()
    assert lines[0].split() == ["variant", "model.layer", "runs", "val", "loss"] and " ± " in lines[1]
    assert all(
        f"<!-- {text} -->" in (tmp_path / "layers.svg").read_text() for text in ("model.layer", "shuffled", "mean")
    )
    runs = [f"{output}/trials/00{number}" for number in (0, 1)]
    table = podtrain("compare", *runs, "--format", "csv", "--plot", tmp_path / "curves.png").stdout
    assert [float(row["val loss mean"]) for row in csv.DictReader(io.StringIO(table))] == [
        folder_of(run).status().best.value for run in runs
    ]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "Did you mean 'mean'" in podtrain("compare", output, "--baseline", "means", code=2).stderr


def test_seeds_and_variants_can_be_added_and_not_changed(make):
    values = make("probe")
    swept(values, {"seeds": [1], "variants": {"a": {}}})
    more = {"seeds": [1, 2], "variants": {"a": {}, "b": {"optimizer.lr": 0.1}}}
    assert [folder_of(row["output"]).status().attempts for row in swept(values, more)] == [1] * 4
    with pytest.raises(InputError, match=r"differs in sweep\.variants"):
        swept(values, more | {"variants": {"a": {}, "b": {"optimizer.lr": 0.2}}})


def test_the_sampler_draws_settings_and_each_gets_all_its_seeds():
    config = Sweep(space={"x": {"min": 0, "max": 1.0}}, seeds=[5, 6], trials=12)
    search, trials = Search(config, "min", 0), []
    while search.wants_more(trials):
        trial = search.next_trial(trials)
        trials.append(trial.replace(state="succeeded", scores=[abs(trial.draws["x"] - 0.2)]))
    assert [[search.seed_of(trial) for trial in group] for group in search.groups(trials)] == [[5, 6]] * 12


def test_a_swept_key_inside_a_variants_map_holds_unless_the_variant_decides_it(make):
    variants = {"a": {"model.lora": {"alpha": 3}}, "b": {"model.lora": {"rank": 9}}, "full": {"model.lora": None}}
    search, trials = (
        Search(Sweep(space={"model.lora.rank": [2, 4]}, sampler="grid", variants=variants), "min", 0),
        [],
    )
    while search.wants_more(trials):
        trials.append(search.next_trial(trials))
    loras = [load_experiment(make(), search.values(trial)).model.lora for trial in trials]
    assert [lora and (lora.rank, lora.alpha) for lora in loras] == [(2, 3), (9, None), None, (4, 3)]


def test_a_control_is_not_the_best_even_if_all_else_fails(make, tmp_path):
    variants = {"wild": {"optimizer": {"type": "sgd", "lr": 1e20}}, "mean": {"model.control": "mean"}}
    assert [row["state"] for row in swept(make("probe"), {"variants": variants})] == ["failed", "succeeded"]
    assert not (tmp_path / "run/best.yaml").exists()


def test_a_sweep_is_one_group_in_wandb_and_its_variants_are_tags(make):
    values, runner = make("probe") | {"logging": {"wandb": {"tags": ["paper"]}}}, mock.Mock()
    runner.start.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        Sweeper(lambda more: load_experiment(values | {"sweep": STUDY}, more)).run(runner)
    wandb = runner.start.call_args.args[0].logging.wandb
    assert (wandb.group, wandb.tags) == ("tiny", ["paper", "probe"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "needs a space, seeds or variants"),
        ({"seeds": [1, 1]}, "is there twice"),
        ({"seeds": [1], "space": {"seed": [1]}}, "sets seed too"),
        ({"seeds": [1], "prune": True}, "needs every trial whole"),
        ({"variants": {"a": {"model.lyer": 1}}}, r"sweep\.variants\.a: model\.lyer: unknown key"),
        ({"variants": {"a": {"validation": {"metric": "r2"}}}}, "the same in every trial"),
        ({"variants": {"a": {"seed": 1}}, "space": {"seed": [2]}}, "none leaves all the keys"),
    ],
)
def test_a_mistake_starts_nothing(make, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        swept(make("probe"), keys)
    assert not (tmp_path / "run").exists()


def test_the_interval_is_that_of_scipys_paired_bootstrap():
    generator = np.random.default_rng(0)
    first = generator.random(3000) < 0.7
    second = np.where(generator.random(3000) < 0.1, generator.random(3000) < 0.4, first)

    def scored(correct):
        groups = [{"correct": int(correct[each].sum()), "rows": len(each)} for each in example_groups(len(correct))]
        samples = [each["correct"] / each["rows"] for each in resampled(groups)]
        return [{"scores": {"accuracy": correct.mean()}, "samples": {"accuracy": samples}}]

    theirs = stats.bootstrap((first * 1.0 - second,), np.mean, n_resamples=2000, method="percentile", rng=generator)
    low, high = theirs.confidence_interval
    assert summary("accuracy", scored(first), scored(second))["interval"] == pytest.approx(
        [low, high], abs=(high - low) / 8
    )


@for_tasks("tagging", "regression")
def test_every_tasks_statistics_can_be_resampled(make, monkeypatch, task):
    monkeypatch.setattr("train_entry.training.evaluation.scoring.RESAMPLES", 50)
    trainer = Trainer(make(task, val=12))
    trainer.fit()
    scores, samples = ScoredSplit.encode(trainer._evaluator, trainer.task, trainer.task.splits().val).bootstrap()
    assert scores == pytest.approx(
        trainer.evaluate(), rel=1e-2 if task.endswith("bf16") else 1e-4, abs=1e-5, nan_ok=True
    )
    assert min(each["loss"] for each in samples) < scores["loss"] < max(each["loss"] for each in samples)


NAMES = ["=1+1", "[a](b) | *c* `d` <i>", r"50% & $x_1$ \input{a} ~^#", "two\nlines -- \x1b[31m"]
ROWS = [
    {
        "name": name,
        "keys": {"k": name},
        "runs": ["a"],
        "planned": 2,
        "split": "val",
        "scores": {f"f1/{NAMES[2]}": score},
    }
    for name, score in zip(
        NAMES, [{"mean": 0.5, "std": 0.01, "difference": -0.1, "interval": [-0.2, 0.0]}] * 4, strict=True
    )
]


def test_names_stay_text_in_csv_and_markdown():
    lines = list(csv.reader(io.StringIO(tables.as_csv(ROWS, "variant"), newline="")))
    assert [line[0] for line in lines[1:]] == ["'=1+1", *NAMES[1:3], "two\nlines -- \\x1b[31m"]
    assert lines[1][3:] == ["0.5", "0.01", "-0.1", "-0.2", "0.0"]
    tokens = MarkdownIt().enable("table").parse(tables.as_markdown(ROWS, "variant"))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert [cell[0].content for cell in cells[5::5]] == [*NAMES[:3], r"two lines -- \x1b[31m"]


def test_names_stay_text_in_latex():
    lines = tables.as_latex(ROWS, "variant").splitlines()
    assert lines[4] == r"=1+1 & =1+1 & 1 of 2 & $0.500 \pm 0.010$ & $-0.100\ [-0.200, +0.000]$ \\"
    assert lines[5].startswith(r"{[}a](b) \textbar{} {*}c{*} `d` \textless{}i\textgreater{} & ")
    assert lines[6].startswith(r"50\% \& \$x\_1\$ \textbackslash{}input\{a\} \textasciitilde{}\textasciicircum{}\# & ")
    assert len(lines) == 10
