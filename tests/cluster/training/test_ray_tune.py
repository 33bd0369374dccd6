"""Real Ray Tune. Ray looks for cloud metadata addresses, so it runs in a network namespace with no route out."""

import json
import os
import subprocess
import sys
import tempfile

import pytest

from tests.support.shared import CHECKOUT, shared_path, unavailable
from tests.test_docs import SNIPPETS, WITH_RAY

pytestmark = pytest.mark.cluster

SEARCH = """
import json, sys
import ray
from ray import tune
from train_entry.ray_tune import ExperimentTrainable

ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1")
base = json.loads(sys.argv[1])


def run(space, scheduler):
    config = tune.TuneConfig(metric="mse", mode="min", scheduler=scheduler)
    results = tune.Tuner(ExperimentTrainable, param_space=base | space, tune_config=config).fit()
    assert not results.errors, results.errors
    curves = [each.metrics_dataframe[["mse", "pid"]].to_dict("list") for each in results]
    keys = [{"lr": each.config["optimizer.lr"], "head": each.config["model.type"]} for each in results]
    return [its | curve for its, curve in zip(keys, curves)]


class PauseOnce(tune.schedulers.FIFOScheduler):
    def on_trial_result(self, controller, trial, result):
        return self.PAUSE if result["training_iteration"] == 2 else self.CONTINUE


heads, rates = tune.grid_search(["single_linear", "double_linear"]), tune.grid_search([1e-2, 1e-6])
space = {"model.type": heads, "optimizer.lr": rates}
found = {"asha": run(space, tune.schedulers.ASHAScheduler(max_t=4, reduction_factor=2))}
best = min(found["asha"], key=lambda trial: trial["mse"][-1])
found["paused"] = run({"model.type": best["head"], "optimizer.lr": best["lr"]}, PauseOnce())
with open("found.json", "w") as file:
    json.dump(found, file)
for snippet in sys.argv[2:]:
    exec(snippet, {})
"""


@pytest.mark.long
def test_asha_tunes_a_probe_on_emobank_and_a_paused_trial_equals_an_unbroken_one(tmp_path, tiny):
    """With a tiny language model, for speed. The snippets of the docs run in the same Ray."""
    if os.geteuid():
        unavailable("a private network namespace needs root")
    base = {"experiment": str(shared_path("experiments/emobank-probe.yaml")), "model.language_model": str(tiny())}
    base |= {"train.epochs": 4, "model.dropout": 0.1, "data.max_length": 16}
    (tmp_path / "examples").symlink_to(CHECKOUT / "examples")
    isolated = [
        "unshare",
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        'ip link set lo up && "$@"',
        "-",
    ]
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
        environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short, "HOME": str(tmp_path)}
        command = [*isolated, sys.executable, "-c", SEARCH, json.dumps(base), *(SNIPPETS[name] for name in WITH_RAY)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]

    found = json.loads((tmp_path / "found.json").read_text())
    best, (paused,) = min(found["asha"], key=lambda trial: trial["mse"][-1]), found["paused"]
    assert best["lr"] == 1e-2 and len(best["mse"]) == 4 and min(len(trial["mse"]) for trial in found["asha"]) < 4
    assert paused["mse"] == best["mse"] and len(set(paused["pid"])) == 2
