"""Predicts one process's parts. The processes of a prediction share files, and no collective."""

import itertools
import json
import logging
from pathlib import Path
from typing import Any

from train_entry.commands.loaded_model import LoadedModel
from train_entry.commands.prediction.parts import Parts
from train_entry.commands.prediction.work import Work
from train_entry.commands.requests import serve_request
from train_entry.console import log
from train_entry.errors import InputError
from train_entry.gc_settings import collect_garbage_rarely
from train_entry.runs.history import json_line
from train_entry.storage import Location, retry_policy
from train_entry.tasks.base import encode_for_prediction


def _serve(request: dict[str, Any]) -> None:
    collect_garbage_rarely()
    retry_policy.ride_out_outages()
    given, rank, processes = json.loads(Path(request["file"]).read_text()), request["rank"], request["processes"]
    work = Work.model_validate(given["work"])
    found = work.found(given["experiment"])
    endpoint = work.endpoint
    parts = Parts(Location(work.output, endpoint))
    if (plan := parts.plan()) is None or plan.work != work.work:
        return
    log.setLevel(logging.ERROR)  # the launcher has read the data, and has given its warnings
    examples = found.examples(labelled=False)
    if len(examples) != plan.rows:
        raise InputError(
            f"The data now has {len(examples):,} rows, and had {plan.rows:,}. Start again with --overwrite."
        )
    log.setLevel(logging.ERROR if rank else logging.INFO)

    loaded = LoadedModel(
        found, Location(request["cache"], endpoint), work.device, request["local_rank"], (rank, processes)
    )
    data, unread, passed = encode_for_prediction(loaded.task, examples), iter(examples), 0
    for number in parts.missing(plan):
        if number % processes == rank:
            rows = plan.rows_of(number)
            own, passed = itertools.islice(unread, rows.start - passed, rows.stop - passed), rows.stop
            lines = map(json_line, loaded.rows(own, loaded.evaluator.predictions(data, rows)))
            parts.file(plan, number).write("".join(lines))


if __name__ == "__main__":
    serve_request(_serve)
