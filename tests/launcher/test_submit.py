"""How `submit` refuses when there is no usable cluster. tests/cluster/ covers the rest on a real one."""

import json
import shlex
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from launcher import submit
from launcher.cluster.client import Kubernetes, Unreachable
from train_entry.config.document import dump_yaml
from train_entry.errors import InputError, PodtrainError

TOKEN = "not-for-messages"
PLUGIN_VERSION = "client.authentication.k8s.io/v1"


@pytest.fixture
def experiment(tmp_path):
    (tmp_path / "train.csv").write_text("x,y\n1,2\n2,4\n3,6\n")
    data = {"train": "train.csv", "features": ["x"], "targets": "y"}
    values = {"name": "line", "task": "probe", "output": "s3://bucket/run", "data": data}
    # Nothing here gets as far as the store. If it did, it must not find a real one.
    values["storage"] = {"endpoint_url": f"http://127.0.0.1:{closed_port()}"}
    (tmp_path / "line.yaml").write_text(dump_yaml(values))
    return tmp_path / "line.yaml"


@pytest.fixture(autouse=True)
def kubeconfig(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    def write(port: int, user: dict | None = None, proxy: str | None = None) -> None:
        config = {
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
            "users": [{"name": "me", "user": user or {"token": TOKEN}}],
            "contexts": [
                {"name": "lab", "context": {"cluster": "lab", "user": "me"}},
                {"name": "team", "context": {"cluster": "lab", "user": "me", "namespace": "nlp"}},
            ],
        }
        if proxy:
            config["clusters"][0]["cluster"]["proxy-url"] = proxy
        (tmp_path / "kubeconfig").write_text(json.dumps(config))

    return write


@pytest.fixture
def api_server(kubeconfig):
    """A mock that has no site defaults, and gives every other request the same answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.tokens.add(self.headers["Authorization"])
            status, body = (404, "") if "/configmaps/" in self.path else self.server.answer
            self.send_response(status)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.tokens = set()
        kubeconfig(server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def closed_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"output": "/srv/run"}, {}, "pods cannot keep /srv/run"),
        ({"data.train": "/srv/absent.csv"}, {}, r"data\.train: /srv/absent\.csv does not exist"),
        ({"data.targets": "z"}, {}, r"train\.csv.*'z'"),
        ({"train.micro_batches": 2, "cluster.nodes": 3}, {}, "2 slices cannot occupy 3 processes"),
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
    kubeconfig(port := closed_port())
    done = subprocess.run([sys.executable, "-m", "launcher", "submit", experiment], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert line.startswith(f"error: Cannot reach the cluster at http://127.0.0.1:{port}: Connection refused.")


def test_context_and_namespace_work_as_in_kubectl(kubeconfig):
    kubeconfig(closed_port())
    assert Kubernetes.connect().namespace == "default"
    assert Kubernetes.connect("team").namespace == "nlp"
    assert Kubernetes.connect("team", "other").namespace == "other"
    with pytest.raises(InputError, match="Did you mean 'team'"):
        Kubernetes.connect("teem")


def test_a_credential_plugin_that_fails_is_named(kubeconfig):
    plugin = {"apiVersion": PLUGIN_VERSION, "command": "no-such-login"}
    kubeconfig(closed_port(), user={"exec": plugin})
    with pytest.raises(InputError, match=r"credential plugin.*no-such-login"):
        Kubernetes.connect()


def plugin_that(script: str) -> dict:
    return {"exec": {"apiVersion": PLUGIN_VERSION, "command": "sh", "args": ["-c", script]}}


def print_credential(**status: str) -> str:
    credential = {"apiVersion": PLUGIN_VERSION, "kind": "ExecCredential", "status": status}
    return f"printf %s {shlex.quote(json.dumps(credential))}"


def test_a_plugin_that_cannot_renew_its_token_is_named_once_the_token_is_refused(kubeconfig, api_server, tmp_path):
    expired = print_credential(token=TOKEN, expirationTimestamp="2020-01-01T00:00:00Z")
    once = f"mkdir {tmp_path}/used 2>/dev/null || {{ echo the login server is down >&2; exit 1; }}; {expired}"
    kubeconfig(api_server.server_port, user=plugin_that(once))
    cluster = Kubernetes.connect()
    api_server.answer = (200, {"gitVersion": "v1"})
    assert cluster.request("GET", "/version") == {"gitVersion": "v1"}
    api_server.answer = (401, {})
    with pytest.raises(Unreachable, match=r"credential plugin .* the login server is down\.$"):
        cluster.request("GET", "/version")


def test_a_token_that_no_header_can_hold_is_refused_and_not_quoted(kubeconfig, api_server):
    kubeconfig(api_server.server_port, user=plugin_that(print_credential(token=f"Welcome!\n{TOKEN}")))
    with pytest.raises(InputError, match="holds a line break") as raised:
        Kubernetes.connect().send("GET", "/version")
    assert TOKEN not in str(raised.value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scheme", "message"),
    [("socks5://", "pip install PySocks"), ("ftp://", "must be an http"), ("", "must be an http")],
)
def test_a_proxy_that_cannot_be_used_is_one_line(kubeconfig, monkeypatch, scheme, message):
    monkeypatch.setitem(sys.modules, "socks", None)  # as if PySocks were not installed
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    kubeconfig(closed_port(), proxy=f"{scheme}me:{TOKEN}@127.0.0.1:{closed_port()}")
    with pytest.raises(InputError, match=message) as raised:
        Kubernetes.connect()
    assert "proxy-url" in str(raised.value) and TOKEN not in str(raised.value)


@pytest.mark.parametrize("content", ["", "just text", "contexts: 3", f'users: [{{token: "{TOKEN}]'])
def test_a_broken_kubeconfig_is_explained_and_not_quoted(tmp_path, content):
    (tmp_path / "kubeconfig").write_text(content)
    with pytest.raises(InputError, match="kubeconfig") as raised:
        Kubernetes.connect()
    assert TOKEN not in str(raised.value)
