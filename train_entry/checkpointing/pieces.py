"""One rank's piece of a sharded checkpoint: a safetensors file, and a receipt by which rank 0 learns that it is stored.

A piece of a tensor is stored flat, under the tensor's name and the position of its first value, as `name@start`.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from train_entry.checkpointing.background import BackgroundQueue
from train_entry.checkpointing.tensor_file import Snapshot
from train_entry.distributed.sharding.layout import ShardRange
from train_entry.errors import StorageError, TrainingError
from train_entry.runs.folder import RunFolder
from train_entry.storage.records import StoredFile
from train_entry.supervision.reporting.stats import Heartbeat

_SECONDS_AFTER_LOSS = 10
"""How long the ranks that are left get to finish their uploads, once one is known to be lost."""


def pieces_to_store(tensors: Mapping[str, Tensor], cuts: Mapping[str, ShardRange], is_first: bool) -> dict[str, Tensor]:
    """Returns what a rank writes, by its names in the file. The first rank also writes the tensors that are whole."""
    whole = {name: tensor for name, tensor in tensors.items() if is_first and name not in cuts}
    # A tensor without any values must still have its type in some file.
    own = {name: cut for name, cut in cuts.items() if tensors[name].numel() or (is_first and 0 in cut.shape)}
    return whole | {f"{name}@{cut.start}": tensors[name] for name, cut in own.items()}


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
    is_peer_lost: Callable[[], bool]

    def wait_for_others(self, folder: RunFolder, attempt_id: str, step: int) -> list[StoredFile] | None:
        """Returns the other ranks' files once all are stored, or None if a rank was lost with its own."""
        found: dict[int, StoredFile] = {}
        started = last_whole = time.monotonic()
        while len(found := found | folder.checkpoints.receipts(attempt_id, step, found.keys())) < self.count - 1:
            now = time.monotonic()
            last_whole = last_whole if self.is_peer_lost() else now
            if now - last_whole > _SECONDS_AFTER_LOSS:
                return None
            if now - started > self.timeout_seconds:
                raise StorageError(
                    f"Only {len(found) + 1} of the {self.count} pieces of {folder.checkpoints.at(step)} have appeared. "
                    "With train.shard, every process must write to one and the same output."
                )
            folder.attempts.check_current(attempt_id)
            time.sleep(min(1.0, 0.02 + (now - started) / 10))
        return [found[index] for index in sorted(found)]


class PieceWriter:
    """Stores the pieces of a rank other than the first, in the background."""

    def __init__(self, folder: RunFolder, attempt_id: str, index: int, heartbeat: Heartbeat, defers: bool) -> None:
        """`defers` is the queue's `defers_takeover`."""
        self.attempt_id = attempt_id
        self.queue = BackgroundQueue(heartbeat, lambda: folder.attempts.check_current(attempt_id), defers)
        self._folder = folder
        self._index = index
        self._stats = heartbeat.stats
        self._snapshot = Snapshot()

    def add_checkpoint(self, step: int, tensors: Mapping[str, Tensor]) -> None:
        """Copies the tensors, and queues the copy. It waits for the last checkpoint, whose memory it reuses."""
        started = time.monotonic()
        self.queue.wait_for("checkpoint")
        content = self._snapshot.take(tensors)

        def store() -> None:
            check_is_finite(self._snapshot, step)
            self._folder.checkpoints.store_piece(self.attempt_id, step, self._index, content)

        self.queue.submit("checkpoint", store)
        self._stats.checkpoint_stall_seconds = time.monotonic() - started


def check_is_finite(snapshot: Snapshot, step: int) -> None:
    if not snapshot.is_finite():
        raise TrainingError(f"The weights are not finite after step {step}. Lower optimizer.lr.")
