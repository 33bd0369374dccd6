"""Caches small JSON values about data files, such as their counts, so that the files need not be read again."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from train_entry.console import log
from train_entry.errors import InputError, PodtrainError
from train_entry.storage import Location
from train_entry.storage.cache import cache_root
from train_entry.storage.records import digest

CACHE_FORMAT = 1
"""The version of the memos and shards in a cache. It is part of every key, so a new one leaves the old files unused."""


def cache_key(*parts: Any) -> str:
    """Returns the name of the cache's folder for whatever depends on `parts`, which are JSON values."""
    return digest(json.dumps([CACHE_FORMAT, *parts], sort_keys=True).encode())[:32]


def node_folder(key: str) -> Location:
    """Returns this machine's own folder for a key."""
    return Location(str((cache_root() / "encoded" / key).absolute()))


class Memos:
    """The cached values of one source. They go to this machine's cache at once, and to `data.cache` on `publish`.

    That way a check of the data writes nothing to a run folder that it has not claimed. With no key, nothing is stored.
    """

    def __init__(self, key: str | None, cache: Location | None, is_kept_on_node: bool) -> None:
        self._key = key
        self._place = cache, is_kept_on_node
        self._on_node = node_folder(key) if key and is_kept_on_node else None
        self._in_cache = cache / key if key and cache else None
        self._values: dict[str, Any] = {}

    def beside(self, key: str | None) -> "Memos":
        """Returns the values of another key, which are kept in the same caches as these."""
        return Memos(key, *self._place)

    def get(self, name: str, compute: Callable[[], Any]) -> Any:
        """Returns the JSON value that is stored under `name`, or else computes and stores it."""
        if name not in self._values:
            value = self._stored(name)
            if value is None:
                value = compute()
                if self._on_node:
                    with contextlib.suppress(PodtrainError):  # a machine without a cache only does the work again
                        (self._on_node / f"{name}.json").write(_serialized(value))
            self._values[name] = value
        return self._values[name]

    def publish(self, cache: Location) -> None:
        """Stores the values in `cache`, where other machines find them."""
        if self._key:
            for name, value in self._values.items():
                file, content = cache / self._key / f"{name}.json", _serialized(value)
                if file.read_if_present() != content:
                    with contextlib.suppress(InputError):  # the cache may be read-only
                        file.write(content)

    def _stored(self, name: str) -> Any:
        for folder in filter(None, [self._on_node, self._in_cache]):
            file, content = folder / f"{name}.json", None
            with contextlib.suppress(InputError, ValueError, KeyError, TypeError, RecursionError):
                content = file.read_if_present()
                value = json.loads(content or b"")["value"]
                if _serialized(value) == content:
                    return value
            if content is not None:
                log.warning("The cache file %s is damaged, and is computed again.", file)
        return None


def _serialized(value: Any) -> bytes:
    checksum = digest(json.dumps(value).encode())
    return json.dumps({"format": CACHE_FORMAT, "sha256": checksum, "value": value}).encode()
