"""`runs` and `prune`, on runs that were really trained."""

import json
import shutil
from unittest import mock

import pytest
from typer.testing import CliRunner

from launcher.actions.jobs.guard import Guard
from launcher.actions.runs.listing import list_runs
from launcher.actions.runs.pruning import Selection, carry_out, plan_pruning
from launcher.cli import app
from launcher.cluster.client import Kubernetes
from tests.support.processes import podtrain
from tests.support.training import fit, folder_of, outcome_of, stop_at
from train_entry.runs.status import JobReference
from train_entry.storage import Location
from train_entry.storage.retries import retry

JOB = JobReference(kind="job", namespace="nlp", name="a")


@pytest.fixture
def root(make, tmp_path):
    """Has a run that succeeded and one that stopped, each with a cache and three checkpoints."""
    values = make("probe") | {"checkpoint": {"every_steps": 2, "keep": 3}}
    fit(values, {"output": tmp_path / "runs/ada/done"})
    stop_at(values, 6, {"output": tmp_path / "runs/bo/sweep/trials/000"})
    (tmp_path / "runs/ada/done/cache/notes.txt").write_text("mine")
    (tmp_path / "runs/data/images").mkdir(parents=True)
    return tmp_path / "runs"


def sizes(folder):
    return {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}


def planned(root, unfinished=False, days=0, is_active=False, user="ada", force=False):
    selection = Selection(unfinished, days * 86400, lambda run, status: is_active)
    return {
        plan.run.root.name: plan
        for plan in plan_pruning(Location(str(root)), selection, Guard(lambda: user, bool, force), Location(str(root)))
    }


def test_runs_lists_each_run_at_any_depth_with_its_size(root):
    done, stopped = json.loads(podtrain("runs", root, "--json").stdout)
    assert (done["run"], done["state"], done["owner"], done["best"]["metric"]) == (
        f"{root}/ada/done",
        "succeeded",
        None,
        "loss",
    )
    assert (stopped["state"], stopped["step"]) == ("stopped", 6)
    for row, folder in ((done, "ada/done"), (stopped, "bo/sweep/trials/000")):
        assert row["bytes"] == pytest.approx(sum(sizes(root / folder).values()), abs=6000)
    assert podtrain("runs", root).stdout.splitlines()[1].split()[:4] == ["ada/done", "-", "succeeded", "loss"]

    (root / "ada/done/status.json").write_text("damaged")
    assert [run.state for run in list_runs(Location(str(root)))] == ["succeeded", "stopped"]
    assert "is not a folder" in podtrain("runs", root / "absent", code=2).stderr


def test_a_finished_run_costs_one_request(root):
    with mock.patch("train_entry.storage.location.retry", wraps=retry) as request:
        list_runs(Location(str(root / "ada")))
    urls = [call.args[0].url for call in request.call_args_list]
    assert [Location(url).name for url in urls if "/done" in url] == ["status.json"]


def test_prune_shows_first_and_leaves_a_run_that_goes_on_as_an_unpruned_one(root, make, tmp_path):
    run, before = root / "ada/done", sizes(root)
    whole, (listed, _) = outcome_of(run), list_runs(Location(str(root)))
    shutil.copytree(run, tmp_path / "unpruned")
    [shown] = json.loads(podtrain("prune", root, "--json").stdout)
    assert (
        (len(shown["checkpoints"]), shown["removed"]) == (2, False) and shown["cache_files"] and sizes(root) == before
    )

    assert "Freed" in podtrain("prune", root, "--yes").stderr
    gone = before.keys() - sizes(root).keys()
    assert sum(before[name] for name in gone) == shown["bytes"] and all(name.startswith("ada/done/") for name in gone)
    assert outcome_of(run) == whole and (run / "cache/notes.txt").exists()
    assert folder_of(run).checkpoints.steps() == [whole["state"][1]]
    after, _ = list_runs(Location(str(root)))
    assert after.updated == listed.updated and after.bytes < listed.bytes
    assert "nothing to free" in podtrain("prune", root).stderr

    for output in (run, tmp_path / "unpruned"):
        fit(make("probe"), {"output": output, "train.epochs": 9})
    assert outcome_of(run) == outcome_of(tmp_path / "unpruned")


def test_which_runs_are_taken(root):
    assert set(planned(root)) == set(planned(root, unfinished=True, is_active=True)) == {"done"}
    assert set(planned(root, unfinished=True)) == {"done", "000"} and not planned(root, unfinished=True, days=1)
    folder_of(root / "bo/sweep/trials/000").mark_submitted({"name": "a"}, JOB)
    assert set(planned(root, unfinished=True)) == {"done"}

    attempts = folder_of(root / "ada/done").attempts
    attempts.write_reset(attempts.read_reset().replace(owner="ada", is_guarded=True))
    assert planned(root) and planned(root, user="bo", force=True) and not planned(root, user="bo")


def test_a_bare_prune_takes_only_ones_own_runs_even_without_the_guard_and_shows_owners(root, api, monkeypatch):
    """The API server is a mock, and who it takes the user for is a stand-in."""
    monkeypatch.setattr(Kubernetes, "user", lambda _: "ada")
    for name, owner in {"ada/rendered": None, "bo/done": "bo", "bo/rendered": None, "ada/done": "ada"}.items():
        if name != "ada/done":
            shutil.copytree(root / "ada/done", root / name)
        attempts = folder_of(root / name).attempts
        attempts.write_reset(attempts.read_reset().replace(owner=owner))

    def prune(output_root, *flags):
        site = json.dumps({"format": 1, "guard": False, "output_root": output_root})
        api.others["podtrain-site"] = 200, {"data": {"site.yaml": site}}
        return CliRunner().invoke(app, ["prune", *flags], catch_exceptions=False).stdout

    def taken(*arguments):
        return [row["run"].removeprefix(f"{root}/") for row in json.loads(prune(*arguments, "--json"))]

    assert taken(str(root)) == ["ada/done"]
    assert taken(str(root), str(root / "bo")) == ["bo/rendered"]
    assert [line.split()[:2] for line in prune(str(root), "--force").splitlines()[1:]] == [
        ["ada/done", "ada"],
        ["ada/rendered", "-"],
        ["bo/done", "bo"],
        ["bo/rendered", "-"],
    ]
    of_bo = sizes(root / "bo")
    assert taken(f"{root}/{{user}}", "--yes") == ["ada/done", "ada/rendered"]
    assert sizes(root / "bo") == of_bo and len(folder_of(root / "ada/done").checkpoints.steps()) == 1


@pytest.mark.parametrize(
    ("path", "keeps_cache", "kept_checkpoints"),
    [("done", False, 0), ("done/cache", True, 0), ("done/checkpoints/{step}", False, 1), ("*/c*/*", True, 2)],
)
def test_what_another_run_uses_stays(root, path, keeps_cache, kept_checkpoints):
    step = min((root / "ada/done/checkpoints").iterdir()).name
    other = {"name": "a", "data": {"any": [f"{root}/ada/{path.format(step=step)}"]}}
    folder_of(root / "queued").mark_submitted(other, JOB)
    plan = planned(root).get("done")
    steps, cache_files = (plan.steps, plan.cache_files) if plan else ([], 0)
    assert (cache_files == 0, 2 - len(steps)) == (keeps_cache, kept_checkpoints)


def test_the_cache_of_a_sweep_that_shares_the_runs_folder_stays(root):
    trial = {"name": "a", "data": {"cache": f"{root}/ada/done/cache"}}
    folder_of(root / "ada/done/trials/000").mark_submitted(trial, JOB)
    assert planned(root)["done"].cache_files == 0


@pytest.mark.parametrize("change", ["damaged", "started again"])
def test_a_run_that_needs_its_files_after_all_is_left(root, change, messages):
    plan, run = planned(root)["done"], folder_of(root / "ada/done")
    if change == "damaged":
        run.checkpoints.tensor_files(run.checkpoints.newest())[0].write("short")
    else:
        run.mark_submitted({"name": "a"}, JOB)
    before = sizes(root)
    assert not carry_out(plan) and sizes(root) == before and change in messages.text
