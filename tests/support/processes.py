"""Real processes: the `podtrain` command, and groups of ranks."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.request

import psutil

from tests.support.forks import FORKS, can_fork_commands, run_module, running_coverage, start_fork
from train_entry.config.document import dump_yaml

PODTRAIN = [sys.executable, "-m", "launcher"]
_PORTS_FOR_A_WORKER = 1000
_FIRST_PORT = 12_000 + _PORTS_FOR_A_WORKER * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 16)
_PORTS = (_FIRST_PORT + number % _PORTS_FOR_A_WORKER for number in itertools.count(os.getpid()))


def podtrain(*arguments, code=0, cwd=None, env=None):
    """Runs the command in a process of its own, and checks its exit code."""
    arguments = list(map(str, arguments))
    if env is None and can_fork_commands():
        done = run_module("launcher", arguments, cwd)
    else:
        done = subprocess.run([*PODTRAIN, *arguments], capture_output=True, text=True, check=False, cwd=cwd, env=env)
    assert done.returncode == code, done.stderr
    return done


def write_experiment(folder, values):
    path = folder / "experiment.yaml"
    path.write_text(dump_yaml(values))
    return path


def free_port():
    """Returns a port that stays free, since the kernel hands out only higher ones and each worker has its own."""
    for port in itertools.islice(_PORTS, _PORTS_FOR_A_WORKER):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("All the ports of this worker are in use.")


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def workers_of(supervisor_pid):
    """Returns the children of a supervisor's torchrun, in the order of their ranks."""
    children = psutil.Process(supervisor_pid).children()
    workers = [
        worker
        for child in children
        if "train_entry.commands.torchrun" in child.cmdline()
        for worker in child.children()
    ]
    return sorted(workers, key=lambda worker: (worker.create_time(), worker.pid))


def on_ranks(count, function, *arguments, per_node=None):
    """Calls `function` in `count` processes that see torchrun's variables. Returns each one's result."""
    port, results = free_port(), FORKS.Queue()
    shared = count, per_node or count, port, results, function, arguments
    ranks = [start_fork(_rank, rank, *shared) for rank in range(count)]
    try:
        found = {}
        while len(found) < count:
            rank, value, error = results.get(timeout=300)
            assert error is None, error
            found[rank] = value
        return [found[rank] for rank in range(count)]
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def _rank(rank, count, per_node, port, results, function, arguments):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(LOCAL_RANK=str(rank % per_node), LOCAL_WORLD_SIZE=str(per_node))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    try:
        result = rank, function(*arguments), None
    except BaseException:
        result = rank, None, traceback.format_exc()
    if measured := running_coverage():
        measured.save()  # now, since this process will be killed
    results.put(result)
    time.sleep(300)  # a rank that left would break its peers' last collective


def as_pod(values, code, **variables):
    """Runs a pod's first process here, and returns its log. It is scraped, so that it need not wait for Prometheus."""
    port = free_port()
    experiment = json.dumps(values | {"logging": {"prometheus_port": port}})
    environment = os.environ | variables | {"PODTRAIN_EXPERIMENT": experiment}
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen([sys.executable, "-m", "train_entry"], env=environment, stdout=log, stderr=log) as pod:
            while pod.poll() is None:
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").close()
                time.sleep(0.5)
        log.seek(0)
        said = log.read()
    assert pod.returncode == code, said
    return said
