"""How `submit` refuses when there is no usable cluster. tests/cluster/ covers the rest on a real one."""

import subprocess
import sys

import pytest

from launcher import submit
from tests.launcher.mock_api import TOKEN
from tests.support.processes import free_port
from train_entry.config.document import dump_yaml
from train_entry.errors import InputError, PodtrainError


@pytest.fixture
def experiment(tmp_path):
    (tmp_path / "train.csv").write_text("x,y\n1,2\n2,4\n3,6\n")
    data = {"train": "train.csv", "features": ["x"], "targets": "y"}
    values = {"name": "line", "task": "probe", "output": "s3://bucket/run", "data": data}
    # Nothing here gets as far as the store. If it did, it must not find a real one.
    values["storage"] = {"endpoint_url": f"http://127.0.0.1:{free_port()}"}
    (tmp_path / "line.yaml").write_text(dump_yaml(values))
    return tmp_path / "line.yaml"


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"output": "/srv/run"}, {}, "pods cannot keep /srv/run"),
        ({"data.train": "/srv/absent.csv"}, {}, r"data\.train: /srv/absent\.csv does not exist"),
        ({"data.targets": "z"}, {}, r"train\.csv.*'z'"),
        ({"train.micro_batches": 2, "cluster.nodes": 3}, {}, "2 micro-batches cannot occupy 3 processes"),
        ({}, {"overwrite": True, "from_step": 1}, "only one of them"),
        ({}, {"namespace": "a/b"}, "not a namespace"),
    ],
)
def test_mistakes_are_found_before_the_job_is_sent(experiment, api_server, overrides, options, message):
    with pytest.raises(InputError, match=message):
        submit(experiment, overrides, **options)


def test_a_missing_kubeconfig_is_explained(experiment):
    with pytest.raises(InputError, match="No cluster is configured"):
        submit(experiment)


def test_a_bad_row_costs_no_cluster_time(experiment, api_server):
    (experiment.parent / "train.csv").write_text("x,y\n1,2\n2,four\n")
    with pytest.raises(InputError, match=r"train\.csv:3"):
        submit(experiment)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((404, "404 page not found"), "no PyTorchJob resource. Install .* or use --set cluster.kind=job"),
        ((200, {"resources": [{"name": "notebooks"}]}), "no PyTorchJob resource"),
        ((403, {"message": 'User "me" cannot\nget it'}), 'refused: User "me" cannot get it'),
        ((401, {"message": "Unauthorized"}), "Log in again"),
        ((503, "<html>\n</html>"), r"cannot serve the request \(503\)"),
        ((200, "<html>\n</html>"), "does not answer as Kubernetes does"),
    ],
)
def test_the_clusters_refusal_is_one_line(experiment, api_server, answer, message):
    api_server.answer = answer
    with pytest.raises(PodtrainError, match=message) as raised:
        submit(experiment)
    assert "\n" not in str(raised.value)
    assert api_server.tokens == {f"Bearer {TOKEN}"}


def test_an_unreachable_cluster_is_one_line(experiment, kubeconfig):
    kubeconfig(port := free_port())
    done = subprocess.run([sys.executable, "-m", "launcher", "submit", experiment], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert line.startswith(f"error: Cannot reach the cluster at http://127.0.0.1:{port}: Connection refused.")
