"""How the client finds its credentials and reads lists. The server is a mock."""

import json
import shlex
import sys

import pytest

from launcher.cluster.client import Kubernetes, Unreachable
from launcher.manifests.resources import POD
from tests.launcher.mock_api import TOKEN, pod
from tests.support.processes import free_port
from train_entry.errors import InputError

PLUGIN_VERSION = "client.authentication.k8s.io/v1"


@pytest.mark.parametrize("faults", [[], [None, 410]])
def test_a_list_has_each_item_once_even_if_its_pages_expire(api, faults):
    api.pods, api.faults = [pod(name) for name in "abcd"], list(faults)
    assert [found["metadata"]["name"] for found in Kubernetes.connect().find(POD)] == list("abcd")
    assert api.faults == []


def test_context_and_namespace_work_as_in_kubectl(kubeconfig):
    kubeconfig(free_port())
    assert Kubernetes.connect().namespace == "default"
    assert Kubernetes.connect("team").namespace == "nlp"
    assert Kubernetes.connect("team", "other").namespace == "other"
    with pytest.raises(InputError, match="Did you mean 'team'"):
        Kubernetes.connect("teem")


def test_a_credential_plugin_that_fails_is_named(kubeconfig):
    plugin = {"apiVersion": PLUGIN_VERSION, "command": "no-such-login"}
    kubeconfig(free_port(), user={"exec": plugin})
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
    kubeconfig(free_port(), proxy=f"{scheme}me:{TOKEN}@127.0.0.1:{free_port()}")
    with pytest.raises(InputError, match=message) as raised:
        Kubernetes.connect()
    assert "proxy-url" in str(raised.value) and TOKEN not in str(raised.value)


@pytest.mark.parametrize("content", ["", "just text", "contexts: 3", f'users: [{{token: "{TOKEN}]'])
def test_a_broken_kubeconfig_is_explained_and_not_quoted(kubeconfig, tmp_path, content):
    (tmp_path / "kubeconfig").write_text(content)
    with pytest.raises(InputError, match="kubeconfig") as raised:
        Kubernetes.connect()
    assert TOKEN not in str(raised.value)
