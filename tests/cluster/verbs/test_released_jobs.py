"""Jobs that release 0.1.0 made, in the hands of today's launcher."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import train_entry
from launcher.actions.jobs import control
from launcher.actions.jobs.following import show_logs, wait_for
from launcher.actions.jobs.listing import list_jobs
from launcher.manifests.kinds.registry import KINDS
from tests.cluster.harness.commands import Command
from tests.cluster.harness.drill import paced_numbers
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.verbs import explained, locator
from tests.support.shared import CHECKOUT
from train_entry.pod_contract import VERSION

pytestmark = pytest.mark.cluster

RELEASE_COMMIT = "1146122"
STORED = CHECKOUT / "tests/stored/format-1/jobs"


def experiment_in(value) -> dict | None:
    """Returns the experiment that manifests give to their pods."""
    if isinstance(value, dict):
        if value.get("name") == "PODTRAIN_EXPERIMENT":
            return json.loads(value["value"])
        value = list(value.values())
    return next(filter(None, map(experiment_in, value)), None) if isinstance(value, list) else None


@pytest.mark.parametrize(
    ("stem", "kind", "state", "reason"),
    [
        ("job", "job", "pending", "no node can take it"),
        ("pytorchjob", "pytorchjob", "pending", "no node can take it"),
        ("trainjob", "trainjob", "pending", "no node can take it"),
        ("queued", "job", "queued", "LocalQueue team doesn't exist"),
    ],
)
def test_a_stored_manifest_is_listed_explained_and_resumed(bench, webhooks, stem, kind, state, reason):
    """Its pods ask for a node that no cluster has. Only the bucket is changed, to one that exists."""
    text = (STORED / f"{stem}.yaml").read_text().replace("s3://bucket", bench.store.url)
    name, manifests = f"old-{stem}", list(yaml.safe_load_all(text))
    output = bench.store / "runs" / name
    (bench.store / "line.csv").write("x,y\n1,2\n2,4\n3,6\n")
    for manifest in manifests:
        bench.cluster.create(manifest)

    [entry] = [each for each in list_jobs(bench.cluster) if each.name == name]
    assert (entry.kind, entry.state, entry.nodes, entry.output) == (kind, state, 2, output.url)
    assert explained(bench, name, reason).state == "pending"
    assert control.resume(locator(bench), name, nodes=None) is None

    control.suspend(locator(bench), name)
    resumed = control.resume(locator(bench), output.url if state == "queued" else name, nodes=None)
    assert KINDS[kind].node_count(bench.cluster.get(KINDS[kind].resource, name)) == 2
    assert experiment_in(resumed.manifests) == experiment_in(manifests) is not None
    explained(bench, name, reason)


@pytest.mark.long
def test_a_suspended_job_whose_pods_run_the_release_is_resumed_to_its_end(bench, prometheus):
    if not bench.settings.host_mounts:
        pytest.skip("The release's code reaches the pods as a host mount.")
    (release := bench.folder / "release").mkdir()
    archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", RELEASE_COMMIT, "launcher", "train_entry"])
    subprocess.run(["tar", "--extract", "--directory", release], input=archive, check=True)

    values = paced_numbers(bench)
    job = bench.job("released", values, kind="job", env={"PACED": "yes"})
    experiment = yaml.safe_load(job.file.read_text())
    [ours] = [
        volume["hostPath"]
        for volume in experiment["cluster"]["pod"]["spec"]["volumes"]
        if Path(volume["hostPath"]["path"]) == Path(train_entry.__file__).parent
    ]
    ours["path"] = str(release / "train_entry")  # so that today's code is not in the pods at all
    job.file.write_text(yaml.safe_dump(experiment))
    Command(sys.executable, "-m", "launcher", "submit", job.file, folder=release).finish()
    eventually(lambda: (status := job.run.status()).state == "running" and status.step, "the first steps", 300, 1)
    Command(sys.executable, "-m", "launcher", "suspend", job.name, "-n", bench.namespace, folder=release).finish()
    stopped, steps = explained(bench, job.name, "is suspended"), values["train"]["max_steps"]
    assert 0 < stopped.step < steps

    control.resume(locator(bench, {"cluster.env.PACED": None}), job.name, nodes=None)
    ended = wait_for(locator(bench), job.name, 300)
    assert (ended.state, ended.step) == ("succeeded", steps), ended.reason
    assert [row["step"] for row in job.run.history() if row["split"] == "train"] == list(range(1, steps + 1))
    lines = []
    show_logs(locator(bench), job.name, lambda node, line: lines.append(line), node=0, follow=False)
    versions = dict.fromkeys(line for line in lines if line.endswith(" rendered"))
    assert list(versions) == [f"podtrain 0.1.0 runs what podtrain {each} rendered" for each in ("0.1.0", VERSION)]
    assert sum(line.startswith("step 1/") for line in lines) == 1
