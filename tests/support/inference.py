"""Runs the code of `podtrain predict` and `podtrain evaluate` in the test's own process."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

from train_entry.commands.inference import Request, serve


def printed(verb, run, data=None, model=None):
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
    )
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()) as output:
        serve(request, Path(scratch))
    return [json.loads(line) for line in output.getvalue().splitlines()]
