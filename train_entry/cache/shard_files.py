"""The files of one encoded split in `data.cache`. Each is checked before it is memory-mapped."""

import contextlib
import json
import zlib

import numpy as np
import safetensors
import safetensors.numpy
from filelock import FileLock

from train_entry.console import log
from train_entry.data.encoded import Arrays
from train_entry.data.memos import CACHE_FORMAT, node_folder
from train_entry.errors import InputError
from train_entry.storage import Location


class ShardFiles:
    """The shards under one key. Those of a remote cache are mapped from copies that a node's processes share."""

    def __init__(self, cache: Location, key: str) -> None:
        self._key = key
        self._folder = cache / key
        self._local = self._folder if cache.is_local else node_folder(key)
        self._damaged: set[int] = set()
        self._is_read_only = False

    def numbers(self) -> set[int]:
        """Returns the numbers of the shards that the cache lists now."""
        names = (name.partition(".") for name in self._folder.names())
        return {int(number) for number, _, suffix in names if number.isdecimal() and suffix == "safetensors"}

    def has(self, number: int) -> bool:
        """Tells whether a shard is there, and was not found to be damaged."""
        return number not in self._damaged and (self._folder / _name(number)).exists()

    def read(self, number: int) -> Arrays | None:
        """Returns a shard's arrays, memory-mapped, or None if it is absent or damaged."""
        stored, local = self._folder / _name(number), self._local / _name(number)
        if stored == local:
            is_stored = stored.exists()
            arrays = self._mapped(local, number) if is_stored else None
        else:
            self._local.path.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{local}.lock"):
                arrays = self._mapped(local, number)
                content = None if arrays else stored.read_if_present()
                if is_stored := content is not None:
                    local.write(content or b"")
                    arrays = self._mapped(local, number)
        if arrays is None and is_stored and number not in self._damaged:
            self._damaged.add(number)
            log.warning("The cache file %s is damaged, and is computed again.", stored)
        return arrays

    def write(self, number: int, arrays: Arrays) -> None:
        """Stores a shard, unless another process has done so, which may have it mapped by now."""
        if self.has(number) and self.read(number):
            return
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        metadata = {"format": str(CACHE_FORMAT), "crc32": self._checksum(number, arrays)}
        content = safetensors.numpy.save(arrays, metadata)
        try:
            if not self._is_read_only:
                (self._folder / _name(number)).write(content)
        except InputError as error:
            log.warning("%s This machine's own cache is used instead.", error)
            self._is_read_only, self._local = True, node_folder(self._key)
        if self._local != self._folder:
            (self._local / _name(number)).write(content)
        self._damaged.discard(number)

    def _mapped(self, file: Location, number: int) -> Arrays | None:
        # Through torch, whose mappings hold no file descriptor, since there may be thousands of shards.
        with (
            contextlib.suppress(OSError, RuntimeError, TypeError, safetensors.SafetensorError),
            safetensors.safe_open(file.url, "pt") as stored,
        ):
            arrays = {name: stored.get_tensor(name).numpy() for name in list(stored.keys())}
            if (stored.metadata() or {}).get("crc32") == self._checksum(number, arrays):
                return arrays
        return None

    def _checksum(self, number: int, arrays: Arrays) -> str:
        """Returns a checksum of the arrays, the key and the number, so that a file under a wrong name is not used."""
        layout = [(name, arrays[name].dtype.str, arrays[name].shape) for name in sorted(arrays)]
        checksum = zlib.crc32(json.dumps([self._key, number, layout]).encode())
        for name in sorted(arrays):
            checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
        return f"{checksum:08x}"


def _name(number: int) -> str:
    return f"{number:05d}.safetensors"
