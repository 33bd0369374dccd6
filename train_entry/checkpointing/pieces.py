"""One rank's piece of a sharded checkpoint: a safetensors file, and a receipt by which rank 0 learns that it is stored.

A piece of a tensor is stored flat, under the tensor's name and the position of its first value, as `name@start`.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from train_entry.distributed.sharding.layout import ShardRange
from train_entry.errors import StorageError
from train_entry.runs.folder import RunFolder
from train_entry.storage.records import StoredFile

_SECONDS_AFTER_LOSS = 10
"""How long the ranks that are left get to finish their uploads, once one is known to be lost."""


def pieces_to_store(
    tensors: Mapping[str, Tensor], ranges: Mapping[str, ShardRange], is_first: bool
) -> dict[str, Tensor]:
    """Returns what a rank writes, by its names in the file. The first rank also writes the tensors that are whole."""
    whole = {name: tensor for name, tensor in tensors.items() if is_first and name not in ranges}
    # A tensor without any values must still have its type in some file.
    own = {name: each for name, each in ranges.items() if tensors[name].numel() or (is_first and 0 in each.shape)}
    return whole | {f"{name}@{each.start}": tensors[name] for name, each in own.items()}


def split_name(stored_name: str) -> tuple[str, int | None]:
    """Returns a stored tensor's own name, and the start of the piece, which is None for a whole tensor."""
    name, _, start = stored_name.rpartition("@")
    return (name, int(start)) if name and start.isdecimal() else (stored_name, None)


@dataclass(frozen=True)
class Pieces:
    """What rank 0 needs to commit a sharded checkpoint."""

    count: int
    shapes: dict[str, list[int]]
    timeout_seconds: float
    is_piece_lost: Callable[[], bool]

    def wait_for_others(self, folder: RunFolder, attempt_id: str, step: int) -> list[StoredFile] | None:
        """Returns the other ranks' files once all are stored, or None if a rank was lost with its own."""
        found: dict[int, StoredFile] = {}
        started = last_healthy = time.monotonic()
        while len(found := found | folder.checkpoints.receipts(attempt_id, step, found.keys())) < self.count - 1:
            now = time.monotonic()
            last_healthy = last_healthy if self.is_piece_lost() else now
            if now - last_healthy > _SECONDS_AFTER_LOSS:
                return None
            if now - started > self.timeout_seconds:
                raise StorageError(
                    f"Only {len(found) + 1} of the {self.count} pieces of {folder.checkpoints.at(step)} have appeared. "
                    "With train.shard, every process must write to one and the same output."
                )
            folder.attempts.check_current(attempt_id)
            time.sleep(min(1.0, 0.02 + (now - started) / 10))
        return [found[index] for index in sorted(found)]
