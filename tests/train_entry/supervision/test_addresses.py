"""Where the exporter, gloo and NCCL listen. `tests/cluster/network/` has real interfaces and real pods."""

import contextlib
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.support.processes import eventually, free_port, on_ranks
from train_entry.distributed import process_group
from train_entry.distributed.ranks import Ranks
from train_entry.errors import InputError
from train_entry.supervision.reporting.exporter import Exporter
from train_entry.supervision.topology import Topology

EKS_POD = {"lo": ["127.0.0.1", "::1"], "v4if0": ["169.254.172.2"], "eth0": ["2001:db8::7", "fe80::1%eth0"]}
NODE = {"lo": ["127.0.0.1"], "cni0": ["10.42.0.1"], "eth1": ["192.0.2.1", "192.0.2.7", "2001:db8::7"]}


def get(host, port, path="/metrics"):
    """Returns the status and the text of the answer, or None if nothing listens."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{host}:{port}{path}") as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None


def pod_on_the_node(name, port):
    experiment = SimpleNamespace(name=name, logging=SimpleNamespace(prometheus_port=port))
    return Exporter.of_pod(experiment, {"PODTRAIN_POD_UID": f"uid-{name}", "PODTRAIN_POD_IP": "127.0.0.1"})


def liveness_probe(name, port):
    command = [sys.executable, "-m", "train_entry.commands.liveness", str(port)]
    return subprocess.run(command, env=os.environ | {"PODTRAIN_POD_UID": f"uid-{name}"}, capture_output=True, text=True)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="This machine has no IPv6.")
def test_the_exporter_answers_over_ipv4_and_ipv6():
    with contextlib.closing(Exporter("run", port := free_port())):
        for host in ("127.0.0.1", "[::1]"):
            assert 'podtrain_failed{run="run"} 0.0' in get(host, port)[1]


def test_the_exporter_answers_where_the_kernel_has_no_ipv6(monkeypatch):
    class Ipv4Socket(socket.socket):
        def __init__(self, family=-1, *arguments, **options):
            if family == socket.AF_INET6:
                raise OSError("Address family not supported by protocol")
            super().__init__(family, *arguments, **options)

    monkeypatch.setattr(socket, "socket", Ipv4Socket)
    with contextlib.closing(Exporter("run", port := free_port())):
        assert get("127.0.0.1", port)[0] == 200


def test_the_pods_of_a_node_share_a_port_and_hand_it_on():
    port = free_port()
    with contextlib.closing(pod_on_the_node("a", port)):
        assert 'run="a"' in eventually(lambda: get("127.0.0.1", port))[1]
        second = pod_on_the_node("b", port)
        for name in "ab":
            status, text = get("127.0.0.1", port, f"/metrics?pod=uid-{name}")
            assert status == 200 and f'podtrain_failed{{run="{name}"}} 0.0' in text
        assert get("127.0.0.1", port)[0] == 400, "the first pod's numbers could be taken for any pod's"
    with contextlib.closing(second):
        assert 'run="b"' in eventually(lambda: get("127.0.0.1", port, "/metrics?pod=uid-b"))[1]
        assert get("127.0.0.1", port, "/metrics?pod=uid-a")[0] == 502
        assert liveness_probe("b", port).returncode == 0
        ended = liveness_probe("a", port)
        assert ended.returncode == 1 and ended.stderr.startswith("The supervisor does not answer")


def test_a_port_that_another_program_of_the_node_has_is_refused():
    with socket.create_server(("0.0.0.0", 0)) as other, pytest.raises(InputError, match=r"in use\. Choose another"):
        pod_on_the_node("a", other.getsockname()[1])


@pytest.mark.parametrize(
    "interfaces, host, has_host_network, given, expected",
    [
        (EKS_POD, "2001:db8::7", False, {}, ["2001:db8::7", "eth0", "=eth0", "AF_INET6"]),
        (NODE, "192.0.2.7", True, {}, ["192.0.2.7", "eth1", "=eth1", "AF_INET"]),
        (NODE, "2001:db8::7", True, {}, ["2001:db8::7", "eth1", "=eth1", "AF_INET6"]),
        (NODE, "192.0.2.7", False, {}, ["192.0.2.7", "eth1", None, None]),
        (NODE, "192.0.2.7", True, {"GLOO_SOCKET_IFNAME": "ib0"}, [None, "ib0", "=eth1", "AF_INET"]),
        (NODE, "192.0.2.7", True, {"NCCL_SOCKET_IFNAME": "ib"}, ["192.0.2.7", "eth1", "ib", None]),
    ],
)
def test_gloo_and_nccl_get_the_pods_address(monkeypatch, interfaces, host, has_host_network, given, expected):
    found = {name: [SimpleNamespace(address=each) for each in addresses] for name, addresses in interfaces.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    variables = given | Topology(1, nodes=2, host=host).network_variables(given, has_host_network)
    names = ["PODTRAIN_GLOO_ADDRESS", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY"]
    assert [variables.get(name) for name in names] == expected


@pytest.mark.gpu_coverage
def test_an_interface_in_nccls_own_file_stands(tmp_path):
    (tmp_path / "nccl.conf").write_text("# the fast one\nNCCL_SOCKET_IFNAME==ens1\n")
    topology = Topology(1, nodes=2, host="127.0.0.1")
    assert "NCCL_SOCKET_IFNAME" in topology.network_variables({}, has_host_network=True)
    assert "NCCL_SOCKET_IFNAME" not in topology.network_variables({"NCCL_CONF_FILE": f"{tmp_path}/nccl.conf"}, True)


def addresses_of_a_group(port):
    os.environ["PODTRAIN_GLOO_ADDRESS"] = "127.0.0.7"
    ranks = process_group.connect(port, 1, Ranks(int(os.environ["RANK"]), 2), torch.device("cpu"), 60, lambda: False)
    ranks.barrier()
    return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def test_gloo_listens_at_the_pods_address_and_not_at_the_first_of_its_interface():
    store = process_group.host_store()
    assert on_ranks(2, addresses_of_a_group, store.port) == [{"127.0.0.7"}] * 2
