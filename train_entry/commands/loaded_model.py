"""Loads a trained model, to score it or to predict with it."""

from pathlib import Path
from typing import Any

from train_entry.commands.models import FoundModel
from train_entry.config.section import ModelPath
from train_entry.context import DEFAULT_TOKEN_BUDGET, Context
from train_entry.distributed.devices import choose_device, has_bf16
from train_entry.storage import Location
from train_entry.tasks.capabilities import LoadsPretrained
from train_entry.tasks.registry import task_of
from train_entry.training.evaluation.scoring import Evaluator


class LoadedModel:
    """A task with its trained model on a device. `cache` takes the encoded data, so that it need not fit in memory."""

    def __init__(
        self, found: FoundModel, cache: Location, device: Any, local_rank: int = 0, place: tuple[int, int] = (0, 1)
    ) -> None:
        """`place` is this process's number among those that share the cache, and their count."""
        experiment, source = found.experiment, found.source
        chosen = choose_device(device or "auto", local_rank, place[1])
        self.task = task = task_of(experiment)
        task.context = Context(
            device=chosen,
            precision=found.card.build.precision_for(experiment.train.precision, has_bf16(chosen))
            if chosen.type == "cuda"
            else "fp32",
            cache_folder=cache,
            revisions=found.card.revisions,
            build=found.card.build,
            planned_place=place,
            token_budget=found.card.token_budget or DEFAULT_TOKEN_BUDGET,
        )
        if isinstance(source, ModelPath):
            assert isinstance(task, LoadsPretrained)
            model = task.load_pretrained(source)
        else:
            model = task.load(Path(source))
        self.evaluator = Evaluator(task, model.to(chosen), experiment, task.context)
