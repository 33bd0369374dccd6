"""Loads a trained model, to score it or to predict with it."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from train_entry.commands.models import FoundModel
from train_entry.config.loop import Precision, Train
from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.context import DEFAULT_TOKEN_BUDGET, Context
from train_entry.data.streams import Examples
from train_entry.distributed.determinism import compute_settings
from train_entry.distributed.devices import choose_device, has_bf16
from train_entry.models.adaptations import STOCK, UNADAPTED
from train_entry.models.quantized.qlora import move_model
from train_entry.models.sources import source_of
from train_entry.storage import Location
from train_entry.tasks.capabilities import LoadsPretrained
from train_entry.tasks.registry import task_of
from train_entry.training.evaluation.scoring import Evaluator
from train_entry.training.evaluation.sources import ScoredSplit


class LoadedModel:
    """A task with its trained model on a device. `cache` takes the encoded data, so that it need not fit in memory."""

    def __init__(
        self, found: FoundModel, cache: Location, device: Any, local_rank: int = 0, place: tuple[int, int] = (0, 1)
    ) -> None:
        """`place` is this process's number among those that share the cache, and their count."""
        experiment, source = found.experiment, found.source
        chosen = choose_device(device or "auto", local_rank, place[1])
        precision = found.precision or _precision_on(chosen, found)
        self.task = task = task_of(experiment)
        task.context = Context(
            device=chosen,
            precision=precision,
            cache_folder=cache,
            revisions=found.card.revisions,
            build=found.card.build.replace(precision=precision),
            planned_place=place,
            token_budget=found.card.token_budget or DEFAULT_TOKEN_BUDGET,
            is_for_inference=True,
        )
        task.adaptations = UNADAPTED if found.card.fast_path else STOCK
        if isinstance(source, ModelPath):
            assert isinstance(task, LoadsPretrained)
            model = task.load_pretrained(source)
        else:
            model = task.load(Path(source))
        self.model = move_model(model, chosen)
        self.evaluator = Evaluator(task, self.model, experiment, task.context)

    def scored_split(self, examples: Examples) -> ScoredSplit:
        """Encodes examples, so that they can be scored as a whole and by source."""
        return ScoredSplit.encode(self.evaluator, self.task, examples)

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Chooses kernels as training does, but without the slower ones and the few threads of an exact run."""
        return compute_settings(Train(), self.task.context.device)


def _precision_on(device: torch.device, found: FoundModel) -> Precision:
    """Returns the precision in which the model was trained, or fp32 on a device that is much slower in that."""
    build = found.card.build
    if isinstance(found.source, ModelPath):
        build = source_of(found.source, found.card.revisions).build_settings()
    precision = build.precision_for(found.experiment.train.precision, has_bf16(device))
    is_suited = build.trains_on_cpu if device.type == "cpu" else precision == "fp16" or has_bf16(device)
    if precision == "fp32" or is_suited:
        return precision
    log.info(
        "Notice: this device may be very slow in %s, so it computes in fp32. Scores may differ a little "
        "from the run's. To keep them, add --set train.precision=%s.",
        precision,
        precision,
    )
    return "fp32"
