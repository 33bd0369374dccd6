"""A simulated GPU: host tensors that claim to be on CUDA, and refuse what tensors there refuse.

docs/testing.md says what it shows and what it cannot.
"""

import contextlib
import dataclasses
import json
import os
import sys
import threading
import time
from unittest import mock

from tests.support.forks import GPU_STARTUP, GPU_VARIABLE, running_coverage
from tests.support.gpu import autocast, nccl, runtime, tensors
from tests.support.gpu.device import SimulatedGpu, current_gpu, device_of, is_on_gpu, running
from tests.support.gpu.operators import OperatorMode

__all__ = ["SimulatedGpu", "current_gpu", "device_of", "is_on_gpu", "simulate_for_good", "simulated_gpu"]

_until_exit = contextlib.ExitStack()


@contextlib.contextmanager
def simulated_gpu(**hardware):
    """Gives GPUs to this thread, and to the threads and processes that start in the block. Yields the `SimulatedGpu`.

    The keywords are its fields. As on real GPUs, bf16 and FlashAttention need a `capability` of (8, 0) or more.
    """
    assert not running, "a simulated GPU is on already"
    gpu = SimulatedGpu(**hardware)
    paths = dict.fromkeys([GPU_STARTUP, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))])
    variables = {GPU_VARIABLE: json.dumps(dataclasses.asdict(gpu)), "PYTHONPATH": os.pathsep.join(paths)}
    with contextlib.ExitStack() as stack:
        for name, value in variables.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        running.append(gpu)
        stack.callback(running.clear)
        for owner, attributes in (tensors.REPLACEMENTS | runtime.replacements(gpu)).items():
            stack.enter_context(mock.patch.multiple(owner, create=True, **attributes))
        stack.enter_context(autocast.cuda_autocast())
        stack.enter_context(nccl.simulated_nccl())
        stack.enter_context(_in_new_threads())
        stack.enter_context(_in_this_thread())
        _forget_hardware()
        stack.callback(_forget_hardware)
        yield gpu


def simulate_for_good():
    """Gives this process the GPUs of the test that started it."""
    _until_exit.enter_context(simulated_gpu(**json.loads(os.environ[GPU_VARIABLE])))
    if measured := running_coverage():
        threading.Thread(target=_keep_saving, args=[measured], daemon=True).start()


def _keep_saving(measured):
    """Saves what coverage has measured each second, since podtrain ends some of its processes with SIGKILL."""
    while True:
        time.sleep(1)
        measured.save()


def _set_variable(name, value):
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextlib.contextmanager
def _in_this_thread():
    with tensors.FunctionMode(), OperatorMode(), autocast.reaching_autocast():
        yield


def _in_new_threads():
    bootstrap = threading.Thread._bootstrap_inner  # `run` would not do, since subclasses replace it

    def with_gpu(thread):
        with _in_this_thread():
            bootstrap(thread)

    return mock.patch.object(threading.Thread, "_bootstrap_inner", with_gpu)


def _forget_hardware():
    """Clears what transformers has cached about the machine's GPUs."""
    for name, function in vars(sys.modules.get("transformers.utils.import_utils", sys)).items():
        if name.startswith("is_") and any(word in name for word in ("cuda", "gpu", "tf32")):
            getattr(function, "cache_clear", lambda: None)()
