"""From an experiment file to pods, S3 and Prometheus, on real data."""

import json
import shutil

import fsspec
import pytest

from launcher import submit
from tests.support.shared import shared_path
from train_entry.storage import Location

pytestmark = pytest.mark.cluster

KINDS = ("job", "pytorchjob")


@pytest.fixture(scope="module")
def trained(bench, banking, prometheus, tmp_path_factory):
    """Both kinds train side by side in two pods each. Their local inputs are then removed."""
    local = tmp_path_factory.mktemp("inputs")
    shutil.copytree(banking["data"]["train"].parent, local, dirs_exist_ok=True)
    values = banking | {
        "model": {"pretrained": local / "bert"},
        "data": banking["data"] | {"train": local / "train.csv", "val": local / "test.csv"},
    }
    jobs = {kind: bench.job(f"Banking_{kind}", values, kind=kind, nodes=2) for kind in KINDS}
    commands = {"job": jobs["job"].submit("--wait"), "pytorchjob": jobs["pytorchjob"].submit("--follow")}
    finished = {kind: (jobs[kind], commands[kind].finish()) for kind in KINDS}
    shutil.rmtree(local)
    return finished


@pytest.mark.parametrize("kind", KINDS)
def test_two_pods_train_and_store_checkpoints_and_the_model(trained, kind):
    job, command = trained[kind]
    assert command.stdout == f"{job.on_cluster.reference}\n"
    assert "Finished. Best accuracy" in command.stderr
    assert job.run.attempts.newest().nodes == 2
    assert {row["processes"] for row in job.run.history() if row["split"] == "train"} == {2}
    assert list(job.run.checkpoints.committed()) == [50, 100]
    assert "model.safetensors" in (job.output / "model").names()
    assert b"accuracy," in (job.output / "best_metrics.csv").read()


def test_follow_shows_each_line_of_the_leader_once(trained):
    job, command = trained["pytorchjob"]
    logged = job.log(job.pods()[job.run.groups.newest().leader.node]).splitlines()
    assert len(logged) > 3
    assert [line for line in command.stderr.splitlines() if line in logged] == logged


@pytest.mark.parametrize("kind", KINDS)
def test_prometheus_finds_the_pods_and_sees_the_loss_fall(bench, trained, prometheus, kind):
    job, _ = trained[kind]
    run = f'{{run="{job.name}",namespace="{bench.namespace}"}}'
    losses = prometheus.history(f"podtrain_loss{run}")
    assert losses[-1] < losses[0]
    stored = [pytest.approx(row["loss"]) for row in job.run.history() if row["split"] == "train"]
    assert losses[-1] == stored[-1] and all(loss in stored for loss in losses)
    assert prometheus.history(f"podtrain_step{run}")[-1] == 100
    timings = [series["metric"] for series in prometheus.query(f"podtrain_step_duration_seconds{run}[30m]")]
    assert {labels["rank"] for labels in timings} == {"0", "1"}
    assert len({labels["pod"] for labels in timings}) == 2


def test_status_metrics_and_evaluate_need_only_the_url(bench, trained):
    started = [
        [bench.podtrain(verb, job.output, "--json") for verb in ("status", "metrics", "evaluate")]
        for job, _ in trained.values()
    ]
    for status_command, metrics_command, evaluate_command in started:
        status = json.loads(status_command.finish().stdout)
        assert (status["state"], status["step"], status["attempts"]) == ("succeeded", 100, 1)
        assert status["best"]["value"] > 0.8  # chance is 0.125
        rows = [json.loads(line) for line in metrics_command.finish().stdout.splitlines()]
        assert [row["step"] for row in rows if row["split"] == "train"] == list(range(1, 101))
        assert json.loads(evaluate_command.finish().stdout)["accuracy"] == pytest.approx(status["best"]["value"])


def test_both_kinds_give_the_same_model(trained):
    first, second = ((job.output / "model/model.safetensors").read() for job, _ in trained.values())
    assert first == second


def test_a_finished_run_is_known_by_its_inputs_content_and_not_submitted_again(banking, trained):
    job, _ = trained["job"]
    before = job.on_cluster.get()["metadata"]["uid"]
    moved = {"model.pretrained": banking["model"]["pretrained"]}
    moved |= {f"data.{key}": banking["data"][key] for key in ("train", "val")}
    assert submit(job.file, moved).wait().state == "succeeded"
    assert job.on_cluster.get()["metadata"]["uid"] == before


@pytest.mark.parametrize(("flags", "kept"), [({"from_step": 50}, [50]), ({"overwrite": True}, [])])
def test_restart_flags_remove_nothing_before_a_pod_has_trained(bench, banking, trained, flags, kept):
    job = bench.job(f"restart-{len(kept)}", banking, kind="job", nodes=2, script="pass")
    original = trained["job"][0].output
    store, root = fsspec.url_to_fs(original.url, use_listings_cache=False)
    for path in store.find(root):
        (job.output / path.removeprefix(f"{root}/")).copy_from(Location(f"s3://{path}"))
    submission = submit(job.file, **flags)
    assert list(job.run.checkpoints.committed()) == [50, 100]
    assert list(job.run.checkpoints.to_resume().committed()) == kept
    assert (job.run.status().state, job.run.status().job) == ("pending", submission.job)
    assert job.on_cluster.get()["metadata"]["uid"] == submission.uid


@pytest.fixture(scope="module")
def on_urls(bench, prometheus):
    """Two one-pod probes on EmoBank, side by side: one applied with kubectl, and one with a bad row."""
    table = Location.parse(shared_path("data/emobank/emobank.csv")).read()
    header = table.splitlines(keepends=True)[0]
    jobs = {}
    for name, content in (("applied", table), ("bad-row", header + b"a,train,3,3,3,x\nb,train,3,high,3,y\n")):
        (bench.store / f"{name}.csv").write(content)
        data = {"train": bench.store / f"{name}.csv", "split_column": "split", "features": ["V", "A"], "targets": "D"}
        values = {"task": "probe", "data": data, "train": {"epochs": 1}, "optimizer": {"lr": 1e-2}}
        jobs[name] = bench.job(name, values, kind="job")
    waiting = jobs["bad-row"].submit("--wait")
    rendered = bench.podtrain("render", jobs["applied"].file).finish()
    assert rendered.stderr == ""
    bench.kubectl("apply", "--filename=-", stdin=rendered.stdout).finish()
    return jobs, waiting


def test_a_rendered_manifest_trains_with_kubectl_alone(on_urls):
    job = on_urls[0]["applied"]
    assert job.ending()["type"] == "Complete"
    status = job.run.status()
    assert (status.state, status.job) == ("succeeded", job.on_cluster.reference)
    assert status.step == status.total_steps > 200


def test_wait_exits_with_the_runs_code_and_reason(on_urls):
    jobs, waiting = on_urls
    last = waiting.finish(code=2).stderr.splitlines()[-1]
    assert last.startswith("error: ") and "bad-row.csv:3" in last and "high" in last
    assert len(jobs["bad-row"].on_cluster.pods()) == 1
