"""The program of a process that predicts.

It makes its imports, and then reads its request from stdin. If that is closed with none, it exits.
"""

import json
import sys

from train_entry.commands.requests import run_main
from train_entry.gc_settings import collect_garbage_rarely, importing_torch
from train_entry.storage import Location
from train_entry.storage.code_archive import make_importable
from train_entry.tasks.registry import BUILT_IN, task_class


def _main() -> None:
    collect_garbage_rarely()
    with importing_torch():
        from train_entry.commands.prediction.worker import predict_parts

        if not (text := sys.stdin.read()):
            return
        request = json.loads(text)
        for folder in request["code"]:  # which the launcher has found since it started this process
            make_importable(Location(folder), first=False)
        # The user's folders may hold an own copy of a library.
        if (task := request["experiment"]["task"]) in BUILT_IN and not request["code"]:
            task_class(task)
    predict_parts(request)


if __name__ == "__main__":
    run_main(_main)
