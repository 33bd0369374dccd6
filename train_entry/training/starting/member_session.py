"""The session of a worker in a job of several pods, which its supervisor sends from one group to the next."""

import logging
import threading
import time
from collections.abc import Callable

import torch

from train_entry.console import log
from train_entry.distributed import process_group
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost
from train_entry.supervision.control import Place, WorkerChannel
from train_entry.training.starting.session import SupervisedSession

_POLL_SECONDS = 0.02


class MemberSession(SupervisedSession):
    """Connects to the groups that the supervisor names, and tells it when this worker has left them."""

    outlives_group = True

    def __init__(self, channel: WorkerChannel, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._is_connected = False
        self._connection = threading.Lock()
        super().__init__(Ranks(local_rank=channel.local_rank), channel)
        self._store = process_group.host_store() if channel.local_rank == 0 else None
        self.heartbeat.stats.store_port = self._store.port if self._store else 0

    @property
    def job_has_trained(self) -> bool:
        return self._channel.assignment().job_has_trained

    def should_pause(self) -> bool:
        return self._channel.assignment().last_group_paused >= self.group

    def next_place(self, position: int, meanwhile: Callable[[], None]) -> Place | None:
        """Says that this worker has left its group at `position`, and waits for the next. None means to exit."""
        stats = self.heartbeat.stats
        stats.last_group_left, stats.position, self._is_idle = self.group, position, True
        self.heartbeat.publish()
        while not (assignment := self._channel.assignment()).must_exit:
            if assignment.place and assignment.place.group > self.group:
                stats.last_group_entered, self._is_idle = assignment.place.group, False
                self.heartbeat.publish()
                return assignment.place
            meanwhile()
            time.sleep(_POLL_SECONDS)
        return None

    def connect(self, place: Place, device: torch.device) -> Ranks:
        """Returns this worker's ranks in the new group. Raises `PeerLost` if that is called off."""
        local_rank = self._channel.local_rank
        with self._connection:
            if self._is_connected:
                process_group.disconnect(self.ranks)
            self._is_connected, self.group, self.attempt_id = False, place.group, place.attempt_id
        wanted = Ranks(place.first_rank + local_rank, place.world_size, local_rank)
        timeout = self._timeout_seconds
        ranks = process_group.connect(place.store_port, place.group, wanted, device, timeout, self._is_called_off)
        with self._connection:
            self.ranks, self._is_connected = ranks, True
        self.heartbeat.stats.rank = ranks.rank
        log.setLevel(logging.INFO if ranks.is_main else logging.ERROR)
        return ranks

    def break_group(self, error: PeerLost) -> None:
        """Closes this worker's connections, which frees the peers that wait for it, and has the supervisors told."""
        if not self._is_called_off():
            log.info("Leaving the group: %s.", str(error)[:300])
        self.heartbeat.stats.last_group_broken = self.group
        self.heartbeat.publish()
        with self._connection:
            if self._is_connected:
                self.ranks.abort()

    def _abort_if_ordered(self) -> None:
        with self._connection:
            if self._is_connected and self._is_called_off():
                self.ranks.abort()
