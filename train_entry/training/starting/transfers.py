"""Sends a model's state, or a folder, from one rank to another. On GPUs the bytes go over NCCL.

Each transfer begins with a header on the host, so that both ranks are there before NCCL connects them.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from train_entry.checkpointing.tensor_file import TensorSpec
from train_entry.distributed.ranks import Ranks, as_bytes
from train_entry.errors import PeerLost, quoted

_FILE_CHUNK = 64 << 20


def plan_transfers(holders: Sequence[int], lacking: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yields a sender for each lacking rank. One that has received sends too, so the senders double in each round."""
    senders, waiting = list(holders), list(lacking)
    while waiting:
        pairs, waiting = list(zip(senders, waiting, strict=False)), waiting[len(senders) :]
        yield from pairs
        senders += [receiver for _, receiver in pairs]


@dataclass(frozen=True)
class FlatState:
    """The result of `flatten_state`, with the names of the tensors that belong on the host."""

    tensors: dict[str, Tensor]
    layout: Any
    on_host: list[str]

    @classmethod
    def of(cls, tensors: dict[str, Tensor], layout: Any) -> Self:
        return cls(tensors, layout, [name for name, tensor in tensors.items() if tensor.is_cpu])


class Transfers:
    """This rank's end of the transfers among `ranks`. What it receives may be used only after their next `barrier`."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks = ranks
        self._device = device

    def send_state(self, state: FlatState, receiver: int) -> None:
        specs = {name: asdict(TensorSpec.of(tensor)) for name, tensor in state.tensors.items()}
        self._send_header([specs, state.layout, state.on_host], receiver)
        for name, tensor in state.tensors.items():
            self._ranks.send(tensor if name in state.on_host else tensor.detach().to(self._device), receiver)

    def receive_state(self, weights: Mapping[str, Tensor], sender: int, keeps_on_host: bool) -> FlatState:
        """Returns the sender's state, and leaves this rank's `weights` as they are.

        Those that arrive unchanged, as frozen ones do, are not held twice. The others take about as much memory as
        their gradients, which a newcomer has yet to allocate.
        """
        specs, layout, on_host = self._receive_header(sender)
        tensors = {}
        for name, spec in specs.items():
            tensor = TensorSpec(**spec).empty("cpu" if name in on_host else self._device)
            self._ranks.receive(tensor, sender)
            if name in weights and torch.equal(as_bytes(weights[name]), as_bytes(tensor)):
                tensors[name] = weights[name]
            else:
                tensors[name] = tensor.cpu() if keeps_on_host else tensor
        return FlatState(tensors, layout, on_host)

    def send_folder(self, folder: Path, receiver: int) -> None:
        files = sorted(filter(Path.is_file, folder.rglob("*")))
        self._send_header({path.relative_to(folder).as_posix(): path.stat().st_size for path in files}, receiver)
        for path in files:
            with path.open("rb") as file:
                while chunk := bytearray(file.read(_FILE_CHUNK)):
                    self._ranks.send(torch.frombuffer(chunk, dtype=torch.uint8).to(self._device), receiver)

    def receive_folder(self, folder: Path, sender: int) -> None:
        for name, size in self._receive_header(sender).items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise PeerLost(f"rank {sender} sent the file {quoted(name)}, which lies outside the model's folder")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                for start in range(0, size, _FILE_CHUNK):
                    chunk = torch.empty(min(_FILE_CHUNK, size - start), dtype=torch.uint8, device=self._device)
                    self._ranks.receive(chunk, sender)
                    file.write(chunk.cpu().numpy().data)

    def _send_header(self, value: Any, receiver: int) -> None:
        content = bytearray(json.dumps(value).encode())
        self._ranks.send(torch.tensor(len(content)), receiver)
        self._ranks.send(torch.frombuffer(content, dtype=torch.uint8), receiver)

    def _receive_header(self, sender: int) -> Any:
        self._ranks.receive(length := torch.tensor(0), sender)
        content = bytearray(int(length))
        self._ranks.receive(torch.frombuffer(content, dtype=torch.uint8), sender)
        return json.loads(content)
