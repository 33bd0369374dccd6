"""Protocols for the methods that only some tasks have, and that have no default. Callers ask with `isinstance`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from train_entry.config.section import ModelPath
from train_entry.data.tables.rows import Row


@runtime_checkable
class StreamsWeights(Protocol):
    def save_weights(self, model: Any, folder: Path) -> None:
        """Writes a model that may be sharded, for `save`, without ever holding all its weights."""


@runtime_checkable
class HasFastPath(Protocol):
    def trial_loss(self, model: Any) -> Callable[[], Any] | None:
        """Returns a function that gives a loss on a short input, by which a run checks the model's fast path."""


@runtime_checkable
class GeneratesText(Protocol):
    """A task whose predictions come token by token, which is far faster for many examples at once."""

    @property
    def scores_generations(self) -> bool:
        """Whether its validation generates too."""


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
class StreamsRows(Protocol):
    def stream_rows(self, path: Any, labelled: bool) -> Iterator[tuple[Row, Any]]:
        """Yields the examples of `stream`, each after its row, in a task whose examples do not hold that."""


@runtime_checkable
class CountsTargets(Protocol):
    def count_targets(self, sequences: Any) -> int:
        """Returns the number of target tokens in the sequences of token files, for `validate --data`."""
