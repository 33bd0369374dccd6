"""The loop's state, apart from its tensors. A checkpoint stores the fields of its three parts in one JSON object."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from train_entry.data.plan import PLANNER_VERSION
from train_entry.optim.loss_scaler import LossScaler
from train_entry.pod_contract import VERSION
from train_entry.runs.groups import position_of
from train_entry.training.evaluation.selection import ModelSelection


@dataclass
class Progress:
    """Where the run is in its data, and the settings that were fixed at its first start."""

    micro_batches: int
    warmup_steps: int
    token_budget: int | None = None
    """The most tokens in a pass without gradients. It is None until a start has chosen it."""
    planner_version: int = PLANNER_VERSION
    step: int = 0
    """The steps that are done, which is also the position in the data."""
    validation_due: bool = False
    examples: int = 0
    tokens: int = 0
    loss_sum: float = 0.0
    """The sum of the training losses since the last validation."""
    loss_steps: int = 0
    """The number of steps in `loss_sum`."""
    last_train_loss: float | None = None
    last_metrics: dict[str, float | None] = field(default_factory=dict)
    platform: str | None = None
    """The hardware and the torch of an exact run."""
    fast_path: bool = True
    """Whether the run takes podtrain's fast path. It is false for good once that has failed its check."""
    fast_path_checked_on: list[str] = field(default_factory=list)
    """The platforms on which the fast path has been compared with the stock model."""
    version: str | None = VERSION
    """The version of podtrain that last trained the run, if the checkpoint names one."""

    @property
    def position(self) -> int:
        return position_of(self.step, self.validation_due)

    def after_step(self, loss: float, examples: int, tokens: int) -> None:
        self.step += 1
        self.examples += examples
        self.tokens += tokens
        self.loss_sum += loss
        self.loss_steps += 1

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        self.last_metrics = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self.last_train_loss = self.loss_sum / self.loss_steps if self.loss_steps else None
        self.validation_due, self.loss_sum, self.loss_steps = False, 0.0, 0


@dataclass
class LoopState:
    """The parts that a checkpoint stores. Their field names are part of its format."""

    progress: Progress
    selection: ModelSelection
    scaler: LossScaler
    group: int = 0
    """The group in which the state last changed. Neither this nor `saved_position` is stored."""
    saved_position: tuple[int, str | None] | None = None

    @property
    def position_and_end(self) -> tuple[int, str | None]:
        """The position and the reason for an early end. A new checkpoint is saved only if one has changed."""
        return self.progress.position, self.selection.ended_early

    def to_stored(self) -> dict[str, Any]:
        return asdict(self.progress) | asdict(self.selection) | asdict(self.scaler)

    @staticmethod
    def can_read(stored: Mapping[str, Any]) -> bool:
        """Returns whether this release knows every stored field. To resume without one would change the run."""
        known = {each.name for part in (Progress, ModelSelection, LossScaler) for each in fields(part)}
        return stored.keys() <= known and stored.get("planner_version", PLANNER_VERSION) <= PLANNER_VERSION

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        stored = {"version": None, **stored}

        def read(part: Any) -> Any:
            return part(**{each.name: stored[each.name] for each in fields(part) if each.name in stored})

        return cls(read(Progress), read(ModelSelection), read(LossScaler))
