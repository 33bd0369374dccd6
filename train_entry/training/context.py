"""What a task may use of the run around it."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch

from train_entry.console import log
from train_entry.errors import Stopped
from train_entry.pod_contract import VERSION
from train_entry.runs.records import digest
from train_entry.storage import Location
from train_entry.training.devices import to_device
from train_entry.training.ranks import Ranks

T = TypeVar("T")

CACHE_FORMAT = 1


@dataclass
class Context:
    ranks: Ranks = field(default_factory=Ranks)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "fp32"
    cache: Location | None = None
    revisions: Mapping[str, str] = field(default_factory=dict)
    """The commit of each hub model."""
    should_stop: Callable[[], bool] = lambda: False
    """Also tells the supervisor that this process is making progress."""
    first_version: str = VERSION
    """The version of podtrain that began the run, or the run that the loaded model came from."""

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16 if self.precision == "bf16" else torch.float16)

    def collate(self, examples: list[Any]) -> Any:
        """For `Task.batch`, whose module must not import torch."""
        return torch.utils.data.default_collate(examples)

    def on_device(self, batch: T) -> T:
        moved: T = batch if self.device.type == "cpu" else to_device(batch, self.device)
        return moved

    def shared_out(self, batches: Sequence[np.ndarray], compute: Callable[[np.ndarray], T]) -> Iterator[T]:
        """Computes each batch on one process, and gives all of them every result, in order.

        Raises `Stopped` on all processes if any was asked to stop.
        """
        own: list[T] = []
        for index in self.ranks.share_of(len(batches)):
            if self.should_stop():
                break
            own.append(compute(batches[index]))
        shares = self.ranks.gather(own)
        if sum(map(len, shares)) < len(batches):
            raise Stopped("stopped on request")
        return (shares[index % len(shares)][index // len(shares)] for index in range(len(batches)))

    def cached(self, key: Sequence[Any], compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        """What all processes `compute` together, kept in `data.cache` under a digest of `key`."""
        found = self.recall(key)
        if found is None:
            found = compute()
            self.remember(key, found)
        return found

    def recall(self, key: Sequence[Any]) -> torch.Tensor | None:
        if self.cache is None:
            return None
        content = self.ranks.bytes_from_main(self._read(self._file(self.cache, key)) if self.ranks.is_main else b"")
        return safetensors.torch.load(content)["values"].clone() if content else None

    def remember(self, key: Sequence[Any], values: torch.Tensor) -> None:
        if self.cache is not None and self.ranks.is_main:
            values = values.contiguous()
            metadata = {"format": str(CACHE_FORMAT), "sha256": digest(values.numpy().data.cast("B"))}
            self._file(self.cache, key).write(safetensors.torch.save({"values": values}, metadata))

    @staticmethod
    def _file(cache: Location, key: Sequence[Any]) -> Location:
        return cache / f"{digest(json.dumps([CACHE_FORMAT, *key]).encode())[:32]}.safetensors"

    @staticmethod
    def _read(file: Location) -> bytes:
        content = file.read_if_present()
        if content is None:
            return b""
        end = 8 + int.from_bytes(content[:8], "little")
        with contextlib.suppress(ValueError, KeyError, TypeError, safetensors.SafetensorError):
            if json.loads(content[8:end])["__metadata__"]["sha256"] == digest(memoryview(content)[end:]):
                safetensors.torch.load(content)
                return content
        log.warning("The cache file %s is damaged, and is computed again.", file)
        return b""
