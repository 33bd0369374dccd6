"""The program of a process that predicts.

It makes its imports, and then reads its request from stdin. If that is closed with none, it exits.
"""

import json
import sys

from train_entry.commands.requests import run_main
from train_entry.gc_settings import collect_garbage_rarely


def _main() -> None:
    collect_garbage_rarely()  # first, which shortens the import of torch
    from train_entry.commands.prediction.worker import predict_parts

    if request := sys.stdin.read():
        predict_parts(json.loads(request))


if __name__ == "__main__":
    run_main(_main)
