"""Every verb, from inside a pod whose service account is bound to the chart's Role, with packages from an index."""

import functools
import http.server
import json
import threading
from urllib.parse import urlsplit

import pytest
import typer

from launcher import submit
from launcher.cli import app
from tests.cluster.harness.researcher import install_chart
from tests.cluster.harness.verbs import job_of
from tests.support.package_index import add_wheel
from train_entry.config.document import dump_yaml

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]

OPTIMIZER = """
import garnish, torch

class Garnished(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr=lr)
        print("garnish", garnish.VERSION)
"""
EXPERIMENT = {
    "name": "line",
    "task": "probe",
    "data": {"train": "line.csv", "features": "x", "targets": "y", "val_fraction": 0.2},
    "train": {"max_steps": 6, "batch_size": 8},
    "checkpoint": {"every_steps": 2},
}
OWN_CODE = {"optimizer": {"type": "garnished:Garnished", "lr": 0.1}, "cluster": {"code": "code", "pip": ["garnish"]}}
DECODER = {
    "name": "words",
    "task": "causal_lm",
    "model": {
        "config": {"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 1},
        "tokenizer": "./tokenizer",
        "tokenizer_params": {"eos_token": "[SEP]"},
    },
    "data": {"train": "text.txt"},
}
FILES = {
    "line.csv": "x,y\n" + "".join(f"{n / 50},{n / 25}\n" for n in range(50)),
    "line.yaml": dump_yaml(EXPERIMENT),
    "own.yaml": dump_yaml(EXPERIMENT | OWN_CODE | {"name": "own"}),
    "search.yaml": dump_yaml(EXPERIMENT | {"name": "search", "sweep": {"space": {"optimizer.lr": [0.1]}}}),
    "words.yaml": dump_yaml(DECODER),
    "code/garnished.py": OPTIMIZER,
    "text.txt": "a b\n",
    "tokenizer/tokenizer_config.json": json.dumps({"tokenizer_class": "BertTokenizer"}),
    "tokenizer/vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n",
}
# Each command, and words of its output.
ON_THE_CLUSTER = [
    ("doctor", "ada"),
    ("submit own.yaml", "Only the pods will check your own code"),
    ("list --mine", "own"),
    ("suspend own", "Suspended"),
    ("status own", "suspended"),
    ("resume own", "Created the job"),
    ("wait own", "Finished"),
    ("logs own", "garnish 1.0"),
    ("metrics own", '"step": 6'),
    ("download own model", ""),
    ("runs", "succeeded"),
    ("prune --yes", "Freed"),
    ("delete own", "Deleted"),
]
THE_REST = [
    ("init probe", "task: probe"),
    ("schema", "properties"),
    ("validate line.yaml --data", "is valid"),
    ("render line.yaml", "PyTorchJob"),
    ("run line.yaml --set output=here", "best"),
    ("sweep search.yaml --cluster", "succeeded"),
    ("submit line.yaml --wait", "Finished"),
    ("evaluate line", "loss"),
    ("predict line --data line.csv", "x"),
    ("fork line longer --step 4 --set train.max_steps=8 --cluster --wait", "Finished"),
    ("compare line here", "succeeded"),
    ("metrics line --plot curves.png", ""),
    ("preprocess text.txt --tokenizer tokenizer --output tokens", "tokens"),
    ("run words.yaml --set output=talker", "model"),
    ("chat talker", "not trained on chats"),
    ("selftest --cluster", "Passed"),
]
SCRIPT = """
import os, pathlib, subprocess, sys
os.chdir("/tmp")
for name, text in {files}.items():
    pathlib.Path(name).parent.mkdir(exist_ok=True)
    pathlib.Path(name).write_text(text)
for command, words in {commands}:
    done = subprocess.run([sys.executable, "-m", "launcher", *command.split()], capture_output=True, text=True)
    if done.returncode or words not in done.stdout + done.stderr:
        sys.exit(f"{{command}} exited {{done.returncode}}: {{done.stdout}} {{done.stderr}}")
    print("passed:", command, flush=True)
"""


@pytest.fixture(scope="module")
def index(bench, tmp_path_factory):
    """Serves a package index at the address that the pods reach the store by."""
    if not bench.settings.host_mounts:
        pytest.skip("The index is served from this machine.")
    add_wheel(folder := tmp_path_factory.mktemp("index"), "garnish", "1.0")
    handler, host = (
        functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder),
        urlsplit(bench.settings.pod_endpoint).hostname,
    )
    with http.server.ThreadingHTTPServer((host, 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"PIP_INDEX_URL": f"http://{host}:{server.server_port}", "PIP_TRUSTED_HOST": host}
        server.shutdown()


@pytest.fixture(scope="module")
def site(bench, index, prometheus):
    install_chart(bench, kind="job", env=index)


def test_no_verb_is_left_out():
    verbs = {command.split()[0] for command, _ in ON_THE_CLUSTER + THE_REST}
    assert verbs == set(typer.main.get_command(app).commands)


@pytest.mark.parametrize(
    "commands", [ON_THE_CLUSTER, pytest.param(THE_REST, marks=pytest.mark.long)], ids=["jobs", "rest"]
)
def test_from_inside_a_pod(bench, site, commands):
    server = urlsplit(bench.cluster.host)
    address = {"KUBERNETES_SERVICE_HOST": server.hostname, "KUBERNETES_SERVICE_PORT": str(server.port)}
    script = SCRIPT.format(files=FILES, commands=commands)
    pod = {"spec": {"automountServiceAccountToken": True}}
    job = job_of(bench, f"notebook-{len(commands)}", script, service_account="ada", env=address, pod=pod)
    submit(job.file)
    ending = job.ending(1200)
    log = job.log(job.pods()[0])
    assert ending["type"] == "Complete" and log.count("passed:") == len(commands), log


@pytest.mark.long
def test_a_package_that_is_not_there_fails_the_job_once_with_pips_reason(bench, site):
    job = job_of(bench, "no-package", None, nodes=2, pip=["absent"])
    said = job.submit("--wait").finish(2).stderr
    assert said.count("No matching distribution found for absent") == 1
    assert job.run.status().state == "failed" and "absent" in job.run.status().reason
