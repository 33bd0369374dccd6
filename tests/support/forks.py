"""Processes forked from a server that has done the imports, so that each starts in a moment and not in seconds."""

import atexit
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preload"])

GPU_VARIABLE = "PODTRAIN_TEST_GPU"
"""Describes the simulated GPU that a new process is to have."""
GPU_STARTUP = str(Path(__file__).parent / "gpu/startup")
"""The folder that gives it to a new interpreter, from PYTHONPATH."""

_SERVERS_ENVIRONMENT = dict(os.environ)
_READ_AT_START = ("CUDA_", "HF_", "LANG", "LC_", "OMP_", "PYTHON", "TMPDIR", "TRANSFORMERS_")


def start_fork(function, *arguments):
    """Calls `function` in a new process, which has this one's variables and umask. Returns the process."""
    with mock.patch.dict(os.environ, _SERVERS_ENVIRONMENT, clear=True):
        multiprocessing.forkserver.ensure_running()
    os.umask(umask := os.umask(0o022))  # the only way to read it
    process = FORKS.Process(target=_with_environment, args=(dict(os.environ), umask, function, arguments))
    process.start()
    return process


def can_fork_commands():
    """Returns False if a test has changed a variable that the server has already read, or forks are turned off."""

    def read_at_start(environment):
        paths = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", GPU_STARTUP)]
        variables = {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}
        return variables | {"PYTHONPATH": paths}

    is_current = read_at_start(os.environ) == read_at_start(_SERVERS_ENVIRONMENT)
    return is_current and os.environ.get("PODTRAIN_TEST_FORK") != "0"


def run_module(module, arguments, cwd=None):
    """Runs `python -m module arguments` in a fork. The processes that the module starts are ordinary ones."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        process = start_fork(_as_main, module, arguments, cwd or Path.cwd(), stdout, stderr)
        try:
            process.join()
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, stdout.read_text(), stderr.read_text())


def running_coverage():
    """Returns what measures this process's coverage, or None."""
    return sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None


def _with_environment(environment, umask, function, arguments):
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    if GPU_VARIABLE in environment:
        from tests.support.gpu import simulate_for_good

        simulate_for_good()
    function(*arguments)


def _as_main(module, arguments, cwd, stdout, stderr):
    os.chdir(cwd)
    for descriptor, file in ((1, stdout), (2, stderr)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    atexit._clear()
    sys.argv = [module, *arguments]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # which multiprocessing would skip
