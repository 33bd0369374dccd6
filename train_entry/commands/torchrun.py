"""Runs torchrun for a node's workers. Without a GPU it forks them, so that the node imports torch only once.

Usage: python -m train_entry.commands.torchrun FOLDER TASK. It makes its imports, and then reads the number of workers
from stdin. If that is closed with none, it exits.
"""

import gc
import importlib
import os
import sys
from pathlib import Path

from train_entry.commands import worker
from train_entry.console import log_to_stderr, treat_stdout_as_log
from train_entry.gc_settings import collect_garbage_rarely, importing_torch
from train_entry.storage.code_archive import inherited_folders
from train_entry.supervision.exit_status import record_returncodes
from train_entry.tasks.registry import BUILT_IN, task_class


def main(folder: Path, task: str) -> None:
    """Runs until the workers have ended. `folder` is the one through which the supervisor talks to them."""
    record_returncodes(folder)
    collect_garbage_rarely()
    worker.exit_with(os.getppid())  # torchrun does not notice that forked workers have ended well, and would stay
    log_to_stderr()  # first, since libraries keep the stream that they find when they are imported
    treat_stdout_as_log()
    with importing_torch():
        import torch.distributed.run

        from train_entry.distributed.process_group import host_store

        # torchrun itself wakes CUDA, which a forked process could then not use.
        forks = sys.platform == "linux" and os.environ.get("PODTRAIN_FORK") != "0" and not torch.cuda.is_available()
        if forks:
            _import_for_workers(task)
    if forks:
        gc.freeze()  # or each worker's collector would touch, and so copy, the pages that they share
        program = ["--start-method=fork", "--run-path", worker.__file__]
    else:
        program = ["--no-python", sys.executable, "-uP", "-m", worker.__name__]
    if workers := sys.stdin.read():
        # Each torchrun knows only its own node, so that it stops no worker when another node goes.
        options = ["--nnodes=1", f"--nproc-per-node={workers}", "--max-restarts=0", f"--log-dir={folder / 'torchrun'}"]
        # The static rendezvous stores only JSON, where the others unpickle what they find in the store.
        store = host_store()
        options += ["--rdzv-backend=static", f"--master-addr={store.host}", f"--master-port={store.port}"]
        torch.distributed.run.main([*options, *program, str(folder)])


def _import_for_workers(task: str) -> None:
    """Leaves out the user's own code, which may read its rank or start threads when it is imported."""
    importlib.import_module("train_entry.training.starting.member")
    importlib.import_module("torch._dynamo")  # every optimizer of torch's imports it
    if task in BUILT_IN and not inherited_folders():  # which may hold the user's own copy of a library
        task_class(task)
    if "transformers" in sys.modules:
        importlib.import_module("transformers.modeling_utils")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
