"""What a task may use of the run around it."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from train_entry.cache.cached_map import DataCache
from train_entry.config.loop import Precision
from train_entry.distributed.autocasting import autocast
from train_entry.distributed.devices import seed_generators, to_device
from train_entry.distributed.ranks import Ranks
from train_entry.errors import Stopped
from train_entry.runs.build_settings import BuildSettings
from train_entry.storage import Location

T = TypeVar("T")

DEFAULT_TOKEN_BUDGET = 16_384
"""The `token_budget` of a model whose memory is not known."""


@dataclass
class Context:
    """The device, the precision, the ranks and the cache."""

    ranks: Ranks = field(default_factory=Ranks)
    """A group of this process alone until the run joins its peers, so that loading has no collective in it."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: Precision = "fp32"
    """What this process computes in. It is never `auto`."""
    cache_folder: Location | None = None
    revisions: Mapping[str, str] = field(default_factory=dict)
    """The commit of each hub model."""
    should_stop: Callable[[], bool] = lambda: False
    """Returns whether this process was asked to stop. A call also tells the supervisor that it is making progress."""
    exact_platform: str | None = None
    """With `train.exact`, the hardware, torch and thread count that this process computes with."""
    planned_place: tuple[int, int] = (0, 1)
    """This process's rank and the process count at the job's full size, which divide work done outside a group."""
    is_sharded: bool = False
    """Whether the model is to be sharded over several processes, so that none should load all of it."""
    is_for_inference: bool = False
    """Whether the loaded model is only run under `autocast`, and is neither trained, saved nor handed to a user."""
    build: BuildSettings = field(default_factory=BuildSettings)
    """The settings that the run's first start fixed, or those of the run that the loaded model came from."""
    token_budget: int = DEFAULT_TOKEN_BUDGET
    """The most tokens in a pass without gradients, with their padding and those that it generates."""

    @property
    def cache(self) -> DataCache:
        return DataCache(self.cache_folder, self.planned_place, self.should_stop)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)

    def check_not_stopped(self) -> None:
        """Raises `Stopped` if this process was asked to stop."""
        if self.should_stop():
            raise Stopped("stopped on request")

    def seed(self, *purpose: int | str) -> None:
        """Seeds the random generators from a purpose, such as (seed, "dropout", step, micro-batch)."""
        seed_generators(self.device, *purpose, exact=self.exact_platform is not None)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = self.autocast_dtype
        return autocast(self.device, dtype) if dtype else contextlib.nullcontext()

    def collate(self, examples: list[Any]) -> Any:
        """Applies torch's `default_collate`. It serves `Task.batch`, whose module must not import torch."""
        return torch.utils.data.default_collate(examples)

    def to_device(self, batch: T) -> T:
        """Returns the batch with all its tensors on this process's device."""
        moved: T = batch if self.device.type == "cpu" else to_device(batch, self.device)
        return moved
