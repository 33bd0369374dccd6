"""Runs the code of `podtrain predict` and `podtrain evaluate` in the test's own process."""

import contextlib
import io
import json
import subprocess
from unittest import mock

from train_entry.commands import exporting
from train_entry.commands.inference import print_predictions, print_scores
from train_entry.commands.models import ModelRequest


def printed(verb, run, data=None, model=None, report=False, gif=None, **more):
    """Returns the JSON rows that the verb prints."""
    keys = {"run": str(run), "model": model and str(model), "data": data and str(data)}
    request = ModelRequest(**keys, overrides={"train.device": "cpu"}).replace(**more)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if verb == "evaluate":
            print_scores(request, report, as_json=True)
        else:
            print_predictions(request, gif)
    return [json.loads(line) for line in output.getvalue().splitlines()]


def exporting_here():
    """Has the export of a checkpoint or a merged model run in this process, which has imported transformers already."""

    def run(command, **options):
        exporting._serve(json.loads(command[-1]))
        return subprocess.CompletedProcess(command, 0)

    return mock.patch("train_entry.commands.models.subprocess", mock.Mock(run=run))
