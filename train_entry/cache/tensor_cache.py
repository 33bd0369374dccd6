"""Single tensors in `data.cache`: small facts about a model, and the first release's embeddings and logits."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import safetensors.torch
from torch import Tensor

from train_entry.console import log
from train_entry.distributed.ranks import Ranks
from train_entry.errors import InputError
from train_entry.storage import Location
from train_entry.storage.records import digest

CACHE_FORMAT = 1

Key = Sequence[Any]
"""JSON values that name all that the tensor depends on."""


class TensorCache:
    """Rank 0 reads and writes the files, and gives the other ranks what it finds. With no folder, nothing is kept."""

    def __init__(self, folder: Location | None, ranks: Ranks, platform: str | None = None) -> None:
        """With a `platform`, only tensors that were computed on it are used, since another gives other bits."""
        self.folder = folder
        self._key_suffix = [platform] if platform else []
        self._ranks = ranks

    def get(self, key: Key) -> Tensor | None:
        """Returns the stored tensor, or None if it is absent or damaged. This is a collective."""
        if self.folder is None:
            return None
        file = self._file(self.folder, key)
        content = self._ranks.broadcast_bytes(_read_verified(file) if self._ranks.is_main else b"")
        return safetensors.torch.load(content)["values"].clone() if content else None

    def put(self, key: Key, values: Tensor) -> None:
        if self.folder is not None and self._ranks.is_main:
            values = values.contiguous()
            metadata = {"format": str(CACHE_FORMAT), "sha256": digest(values.numpy().data.cast("B"))}
            with contextlib.suppress(InputError):  # the cache may be read-only
                self._file(self.folder, key).write(safetensors.torch.save({"values": values}, metadata))

    def get_or_compute(self, key: Key, compute: Callable[[], Tensor]) -> Tensor:
        """Returns the stored tensor, or else stores the one that all ranks `compute` together."""
        values = self.get(key)
        if values is None:
            values = compute()
            self.put(key, values)
        return values

    def _file(self, folder: Location, key: Key) -> Location:
        return folder / f"{digest(json.dumps([CACHE_FORMAT, *key, *self._key_suffix]).encode())[:32]}.safetensors"


def _read_verified(file: Location) -> bytes:
    """Returns the file's content, or no bytes if it is absent or damaged."""
    content = file.read_if_present()
    if content is None:
        return b""
    header_end = 8 + int.from_bytes(content[:8], "little")
    with contextlib.suppress(ValueError, KeyError, TypeError, safetensors.SafetensorError):
        if json.loads(content[8:header_end])["__metadata__"]["sha256"] == digest(memoryview(content)[header_end:]):
            safetensors.torch.load(content)
            return content
    log.warning("The cache file %s is damaged, and is computed again.", file)
    return b""
