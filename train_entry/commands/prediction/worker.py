"""Predicts one process's parts. The processes of a prediction share files, and no collective."""

import logging
from typing import Any

from train_entry.commands.loaded_model import LoadedModel
from train_entry.commands.prediction.columns import RowMaker
from train_entry.commands.prediction.inputs import PlannedExamples
from train_entry.commands.prediction.work import Work
from train_entry.console import log
from train_entry.runs.history import json_line
from train_entry.runs.starting.inputs import vouch_for_stores
from train_entry.storage import Location, access_memory, retry_policy


def predict_parts(request: dict[str, Any]) -> None:
    """Predicts the missing parts that fall to the rank in `predict_share`'s request."""
    retry_policy.ride_out_outages()
    work, rank, processes = Work.model_validate(request["work"]), request["rank"], request["processes"]
    parts, plan = work.parts, work.plan
    access_memory.vouch_for(parts.folder.url)  # which the process that started this one has just read
    if parts.plan() != plan:
        return
    is_under_way = len(parts.missing(plan)) < plan.count  # then the job has had every permission that it needs
    for url in filter(None, (work.model, work.data) if is_under_way else ()):
        access_memory.vouch_for(url)
    found = work.found(request["experiment"])
    if is_under_way:
        vouch_for_stores(found.experiment)
    log.setLevel(logging.ERROR)  # the launcher has read the data, and has given its warnings
    planned = PlannedExamples(found)
    log.setLevel(logging.ERROR if rank else logging.INFO)

    loaded = LoadedModel(
        found, Location(request["cache"], work.endpoint), work.device, request["local_rank"], (rank, processes)
    )
    # Only now, so that it covers the model that was loaded.
    planned.check_matches_plan(work.inputs, plan.rows, parts.folder)
    with loaded.computing():
        data, maker = loaded.task.encode_for_prediction(planned.examples), RowMaker(loaded.task, planned.examples)
        numbers = [number for number in parts.missing(plan) if number % processes == rank]
        for number, examples in zip(numbers, planned.in_ranges(map(plan.rows_of, numbers)), strict=True):
            predictions = loaded.evaluator.predictions(data, plan.rows_of(number))
            lines = "".join(json_line(maker.row(*pair)) for pair in zip(examples, predictions, strict=True))
            planned.reading.check_unchanged()
            parts.write(plan, number, lines)
