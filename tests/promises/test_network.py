"""What a run opens to the network, and what it makes of a worker's sudden end."""

import ast
import contextlib
import ipaddress
import os
import re
import signal
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import pytest

from tests.support.processes import PODTRAIN, eventually, free_port, on_ranks, workers_of, write_experiment
from tests.support.tasks.drill_task import drill_experiment
from tests.support.tasks.troubled_task import line_experiment
from tests.support.training import folder_of, stop_at, train

ROOT = Path(__file__).parents[2]
UNPICKLERS = {"pickle", "_pickle", "cloudpickle", "dill", "joblib", "marshal", "shelve", "multiprocessing.managers"}
UNPICKLING_NAME = re.compile(r"(all_gather|gather)_object|(broadcast|scatter|send|recv)_object_list|read_pickle")


def unpickling_in(source):
    """Yields the line of each import, name and argument by which the source could unpickle something."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=name) | ast.alias(name=name) if name in UNPICKLERS:
                yield node.lineno
            case ast.Attribute(attr=name) | ast.Name(id=name) | ast.alias(name=name) if UNPICKLING_NAME.fullmatch(name):
                yield node.lineno
            case ast.Attribute(value=ast.Name(id="torch"), attr="load") | ast.keyword(arg="allow_pickle"):
                yield node.lineno


def test_no_source_unpickles():
    samples = ["import pickle", "from pickle import loads", "dist.all_gather_object(a, b)", "torch.load(file)"]
    assert all(list(unpickling_in(sample)) for sample in samples)
    files = [file for package in ("train_entry", "launcher") for file in (ROOT / package).rglob("*.py")]
    assert len(files) > 100
    assert [f"{file}:{line}" for file in files for line in unpickling_in(file.read_text())] == []


def fit_twice_without_unpickling(values):
    with mock.patch("torch.distributed.distributed_c10d._unpickler", side_effect=AssertionError("unpickled")):
        stop_at(values, 2)
        train(values)


def test_torch_unpickles_nothing_for_a_sharded_run_that_validates_and_resumes(tmp_path):
    values = drill_experiment(steps=4) | {"name": "drill", "output": str(tmp_path / "run")}
    values["train"]["shard"], values["cluster"] = "all", {"code": str(ROOT / "tests/support/tasks")}
    on_ranks(2, fit_twice_without_unpickling, values)
    assert folder_of(values["output"]).status().step == 4


def listening_sockets(first_process):
    """Returns each address at which the process or a descendant takes connections or datagrams."""
    found = set()
    for process in (first_process, *first_process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                if each.status == psutil.CONN_LISTEN or each.type == socket.SOCK_DGRAM:
                    found.add((each.laddr.ip, each.laddr.port))
    return found


@dataclass(frozen=True)
class WatchedRun:
    sockets: set
    metrics_port: int
    log: str


@pytest.fixture(scope="module", params=["forked", pytest.param("started afresh", marks=pytest.mark.long)])
def watched(request, tmp_path_factory):
    """Lists the sockets of a run of two processes, and then ends its second process with a segmentation fault."""
    folder, port = tmp_path_factory.mktemp("watched"), free_port()
    values = line_experiment(folder, "step slowly", 0.1, logging={"prometheus_port": port})
    values["train"]["max_steps"], values["logging"]["every_steps"] = 10_000, 1
    outer = next((name for name in psutil.net_if_addrs() if not name.startswith("lo")), "lo")
    environment = os.environ | {"PODTRAIN_FORK": str(int(request.param == "forked")), "GLOO_SOCKET_IFNAME": outer}
    command, log = [*PODTRAIN, "run", write_experiment(folder, values), "--procs", "2"], folder / "log"
    with log.open("w") as stream, subprocess.Popen(command, stderr=stream, env=environment, cwd=folder) as run:
        try:
            eventually(lambda: "step 2/" in log.read_text() or run.poll() is not None)
            assert run.poll() is None, log.read_text()
            sockets, worker = listening_sockets(psutil.Process(run.pid)), workers_of(run.pid)[1]
            worker.rlimit(psutil.RLIMIT_CORE, (0, 0))
            worker.send_signal(signal.SIGSEGV)
            eventually(lambda: "Starting again" in log.read_text())
        finally:
            run.kill()
    return WatchedRun(sockets, port, log.read_text())


def test_a_local_run_listens_on_loopback_alone_but_for_its_metrics(watched):
    outer = {(host, port) for host, port in watched.sockets if not ipaddress.ip_address(host).is_loopback}
    assert [port for _, port in outer] == [watched.metrics_port]
    assert len(watched.sockets - outer) == 3, "torchrun's store and each rank's gloo, and nothing else"


def test_a_workers_end_names_its_real_signal(watched):
    assert "rank 1 was ended by SIGSEGV (Segmentation fault)" in watched.log
    assert "out of memory" not in watched.log and "Fatal Python error: Segmentation fault" in watched.log
