"""What a release stored opens in every later one. Never change a folder here: for a new format, add another.

Each holds runs that were stopped at step 4 of 9, their inputs, and the losses that they had when left to finish.
`sweeps/` has a sweep that was stopped in its second trial, and `shared-cache/` a filled `data.cache`.
`shard-cache/` is a `data.cache` of shards and counts, which the probe of `format-1` has filled.
`members/` has only the records of a job of two pods, whose leader was killed and whose other pod was then evicted.
`study/` has only the record of a sweep with seeds and variants, and `predictions.csv.parts/` is a half-done prediction.
"""

import json
import shutil
from pathlib import Path

import pytest

from launcher.actions.sweeping.record import SweepRecord
from launcher.actions.sweeping.search import Search
from launcher.actions.sweeping.sweep import Sweeper
from tests.support.processes import podtrain
from tests.support.sweeps import InProcess
from tests.support.training import fit, folder_of, history
from train_entry import InputError, load_experiment
from train_entry.commands.models import ModelRequest, find_model
from train_entry.commands.prediction.parts import Parts, Plan
from train_entry.runs.history import Lineage
from train_entry.storage import Location

STORED = Path(__file__).parent


@pytest.mark.parametrize("file", sorted(STORED.glob("format-*/*.yaml")), ids=lambda file: str(file.relative_to(STORED)))
def test_a_stopped_run_is_read_and_resumed(file, tmp_path):
    root = shutil.copytree(file.parent, tmp_path / "stored")
    run, expected = root / file.stem, json.loads((root / "losses.json").read_text())[file.stem]
    status = folder_of(run).status()
    assert (status.state, status.step, status.best.step) == ("stopped", 4, 3)
    assert [row["loss"] for row in history(run)] == expected[:5]
    fit(root / file.name)
    assert [row["loss"] for row in history(run)] == pytest.approx(expected, rel=1e-3)


def test_a_cache_that_a_release_filled_changes_no_loss_and_loses_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PODTRAIN_CACHE", str(tmp_path / "node"))
    cache = shutil.copytree(STORED / "format-2/shard-cache", tmp_path / "cache")
    files = sorted(cache.rglob("*"))
    fit(STORED / "format-1/probe.yaml", {"output": tmp_path / "run", "data.cache": cache})
    expected = json.loads((STORED / "format-1/losses.json").read_text())["probe"]
    assert [row["loss"] for row in history(tmp_path / "run")] == pytest.approx(expected, rel=1e-3)
    assert set(files) < set(cache.rglob("*"))


def test_a_released_run_resumes_with_the_encoding_named_that_the_release_guessed(tmp_path):
    root = shutil.copytree(STORED / "format-1", tmp_path / "stored")
    with pytest.raises(InputError, match=r"data\.encoding was unset"):
        fit(root / "probe.yaml", {"data.encoding": "cp1251"})
    fit(root / "probe.yaml", {"data.encoding": "cp1252"})
    assert folder_of(root / "probe").status().state == "succeeded"


def test_the_records_of_a_job_of_several_pods_are_read():
    run = folder_of(STORED / "format-2/members")
    status, group = run.status(), run.groups.newest()
    assert (status.state, status.attempts, group.number, group.leader.node) == ("stopped", 3, 5, 1)
    assert 0 < status.goodput < 1 and status.lost_seconds["recovery"] > 0
    assert [(record.member.node, record.passed_probation) for record in run.groups.node_records()] == [
        (0, False),
        (1, True),
    ]
    assert Lineage.required(run.attempts.folder / group.attempt / "lineage.json").parent == 1
    assert [row["step"] for row in run.history()] == list(range(1, status.step + 1)) != []


def test_a_half_done_sweep_goes_on(tmp_path, messages):
    root = shutil.copytree(STORED / "format-1", tmp_path / "stored") / "sweeps"
    sweeper = Sweeper(lambda overrides: load_experiment(root / "layers.yaml", overrides))
    sweeper.run(InProcess())
    ranking, expected = sweeper.ranking(), json.loads((root / "ranking.json").read_text())
    assert [(row["trial"], row["keys"]) for row in ranking] == [(row["trial"], row["keys"]) for row in expected]
    assert [row["score"] for row in ranking] == pytest.approx([row["score"] for row in expected], rel=1e-3)
    assert [folder_of(root / f"layers/trials/00{number}").status().attempts for number in range(3)] == [1, 2, 1]
    assert "Another version of podtrain began this sweep" in messages.text
    assert "Resuming from step 4" in messages.text


def test_the_record_of_a_sweep_with_seeds_and_variants_is_read():
    record = SweepRecord.required(Location(str(STORED / "format-2/study/sweep.json")))
    search = Search(record.config, "min", 0)
    assert [[search.values(trial) for trial in group] for group in search.groups(record.trials)] == [
        [keys | {"seed": seed} for seed in (1, 2)]
        for keys in ({"optimizer.lr": 0.1}, {"optimizer.lr": 0.2}, {"model.control": "mean"})
    ]


def test_the_parts_of_a_half_done_prediction_are_found():
    parts = Parts(Location(str(STORED / "format-2/predictions.csv")))
    assert parts.plan() == Plan.of("sample", 66) and parts.missing(parts.plan()) == [0]


@pytest.mark.parametrize(("task", "data"), [("probe", "val.csv"), ("text_to_pose", "val.jsonl")])
def test_a_model_with_records_of_its_own_is_scored(task, data):
    root = STORED / "format-1"
    scores = json.loads(podtrain("evaluate", root / task / "model", "--data", root / data, "--json").stdout)
    assert scores["loss"] == pytest.approx(json.loads((root / "losses.json").read_text())[task][3], rel=1e-3)


def test_a_released_run_with_a_variable_that_now_counts_as_a_secret_still_gives_its_model(tmp_path):
    run = shutil.copytree(STORED / "format-1", tmp_path / "stored") / "probe"
    values = folder_of(run).experiment_values() | {"cluster": {"env": {"PGPASSWORD": "hunter2", "TZ": "UTC"}}}
    (run / "experiment.yaml").write_text(json.dumps(values))
    found = find_model(ModelRequest(run=str(run)), tmp_path / "model", labelled=False)
    assert found.experiment.cluster_config.env == {"TZ": "UTC"}
