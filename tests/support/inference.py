"""Runs the code of `podtrain predict` and `podtrain evaluate` in the test's own process."""

import contextlib
import io
import json
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from train_entry.commands import exporting
from train_entry.commands.inference import Request, serve


def printed(verb, run, data=None, model=None, **more):
    """Returns the JSON rows that the verb prints."""
    request = Request(
        verb=verb,
        run=str(run),
        model=model and str(model),
        endpoint=None,
        overrides={"train.device": "cpu"},
        data=data and str(data),
        split="val",
        as_json=True,
    ).replace(**more)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()) as output:
        serve(request, Path(scratch))
    return [json.loads(line) for line in output.getvalue().splitlines()]


def exporting_here():
    """Has the export of a checkpoint or a merged model run in this process, which has imported transformers already."""

    def run(command, **options):
        exporting._serve(json.loads(command[-1]))
        return subprocess.CompletedProcess(command, 0)

    return mock.patch("train_entry.commands.models.subprocess", mock.Mock(run=run))
