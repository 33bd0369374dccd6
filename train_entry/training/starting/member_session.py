"""The session of a supervised worker, which its supervisor sends from one group to the next."""

import logging
import os
import threading
import time
from collections.abc import Callable

import torch

from train_entry.console import log
from train_entry.distributed import process_group
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PodtrainError
from train_entry.supervision.control import Place, WorkerChannel
from train_entry.supervision.reporting.stats import Heartbeat
from train_entry.training.starting.session import Session

_POLL_SECONDS = 0.02
_WATCH_SECONDS = 0.1


class MemberSession(Session):
    """Connects to the groups that the supervisor names, and tells it when this worker has left them."""

    def __init__(self, channel: WorkerChannel, timeout_seconds: float) -> None:
        config, heartbeat = channel.config, Heartbeat(channel.stats, channel.write_stats)
        self.outlives_group = config.topology.nodes > 1
        # A run's only node has one group, which torchrun has set up. Among several, a worker is alone until `connect`.
        ranks = Ranks(local_rank=channel.local_rank) if self.outlives_group else Ranks.from_environment(timeout_seconds)
        super().__init__(ranks, heartbeat, config.topology.world_size)
        self.record, self.scratch, self.input_stamps = config.record, channel.folder, config.input_stamps
        self._channel = channel
        self._timeout_seconds = timeout_seconds
        self._is_connected, self._is_idle = not self.outlives_group, False
        self._connection = threading.Lock()
        heartbeat.stats.store_port = int(os.environ["MASTER_PORT"])
        threading.Thread(target=self._watch_assignment, name="podtrain-assignment", daemon=True).start()

    @property
    def job_has_trained(self) -> bool:
        return self._channel.assignment().job_has_trained

    def should_stop(self) -> bool:
        self.heartbeat.publish()
        return self._channel.stop_requested()

    def should_pause(self) -> bool:
        return self.outlives_group and self._channel.assignment().last_group_paused >= self.group

    def next_place(self, position: int, meanwhile: Callable[[], None]) -> Place | None:
        """Reports that this worker has left its group at `position`, and waits for the next. None means to exit."""
        if self.group and not self.outlives_group:
            return None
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
        if not self.outlives_group:
            self.group, self.attempt_id = place.group, place.attempt_id
            return self.ranks
        local_rank, timeout = self._channel.local_rank, self._timeout_seconds
        with self._connection:
            if self._is_connected:
                process_group.disconnect(self.ranks)
            self._is_connected, self.group, self.attempt_id = False, place.group, place.attempt_id
        wanted = Ranks(place.first_rank + local_rank, place.world_size, local_rank)
        ranks = process_group.connect(place.store_port, place.group, wanted, device, timeout, self._is_called_off)
        with self._connection:
            self.ranks, self._is_connected = ranks, True
        self.heartbeat.stats.rank = ranks.rank
        log.setLevel(logging.INFO if ranks.is_main else logging.ERROR)
        return ranks

    def break_group(self, error: PodtrainError) -> None:
        """Closes this worker's connections, which frees the peers that wait for it, and tells the supervisor."""
        if self.outlives_group and not self._is_called_off():
            log.info("Leaving the group: %s.", str(error)[:300])
        self.heartbeat.stats.last_group_broken = self.group
        self.heartbeat.publish()
        with self._connection:
            if self._is_connected:
                self.ranks.abort()

    def _is_called_off(self) -> bool:
        return self._channel.assignment().last_group_aborted >= self.group

    def _watch_assignment(self) -> None:
        """Frees the loop from a collective with a lost peer, and keeps a wait for peers from counting as a hang."""
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._connection:
                if self._is_connected and self._is_called_off():
                    self.ranks.abort()
            if self.ranks.is_waiting or self._is_idle:
                self.heartbeat.publish()
