"""What only some tasks can do. A task has a capability by defining its methods, and callers ask with `isinstance`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from train_entry.config.section import ModelPath


@runtime_checkable
class ChecksData(Protocol):
    def check_data(self, splits: Any) -> None:
        """Raises `InputError` for `Splits` that can be read, but on which training cannot succeed."""


@runtime_checkable
class ChecksLabels(Protocol):
    def check_can_be_scored(self, examples: Any) -> None:
        """Raises `InputError` for examples whose labels seem to be withheld."""


@runtime_checkable
class SharesSweepCache(Protocol):
    def sweep_overrides(self, space: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        """Returns keys that let the first trial of a sweep fill `data.cache` for all the others."""


@runtime_checkable
class HasAttachments(Protocol):
    def attachments(self) -> Mapping[str, Path]:
        """Returns local files that never change and belong beside what `save` writes, by their names there."""


@runtime_checkable
class StreamsWeights(Protocol):
    def save_weights(self, model: Any, folder: Path) -> None:
        """Writes a model that may be sharded, for `save`, without ever holding all its weights."""


@runtime_checkable
class Reports(Protocol):
    def report(self, statistics: Any) -> dict[str, Any]:
        """Returns each label's scores as `report`, and perhaps a matrix as `confusion`, for `evaluate --report`."""


@runtime_checkable
class EncodesForPrediction(Protocol):
    def encode_for_prediction(self, examples: Any) -> Any:
        """Returns examples that are to be predicted as `batch` draws from them, where training takes another form."""


@runtime_checkable
class Animates(Protocol):
    def animate(self, example: Any, prediction: dict[str, Any]) -> bytes:
        """Returns a GIF of a prediction, for `podtrain predict --gif`."""


@runtime_checkable
class LoadsPretrained(Protocol):
    def load_pretrained(self, path: ModelPath) -> Any:
        """Returns a trained model that need not come from podtrain, for `--model`."""


@runtime_checkable
class Tokenizes(Protocol):
    def prepare_preview(self) -> None:
        """Loads the task's `tokenizer` and sets its `max_length`, and loads no weights."""

    def tokenized(self, examples: list[Any]) -> Any:
        """Returns the examples as a shard, which has the column `ids`.

        `validate --data` also reads `target_counts`, `target_ids`, `target_spans` and `notes`, if the shard has them.
        """


@runtime_checkable
class CountsTargets(Protocol):
    def count_targets(self, sequences: Any) -> int:
        """Returns the number of target tokens in the sequences of token files, for `validate --data`."""


def check_data(task: object, splits: Any) -> None:
    """Lets the task refuse the splits, if it has such a check."""
    if isinstance(task, ChecksData):
        task.check_data(splits)
