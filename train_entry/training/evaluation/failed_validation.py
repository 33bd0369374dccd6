"""Saves a checkpoint when a validation fails on any rank, so that the steps before it are not lost."""

import contextlib
from collections.abc import Iterator

from train_entry.checkpointing.checkpointer import Checkpointer
from train_entry.checkpointing.writer import Uploader
from train_entry.errors import PeerLost, Stopped, Superseded
from train_entry.runs.groups import position_of
from train_entry.training.coordinator import Coordinator
from train_entry.training.evaluation.scoring import FailedElsewhere
from train_entry.training.losses import NotFinite
from train_entry.training.progress import LoopState
from train_entry.training.starting.session import keeping_first_error


class RestorePoint:
    """The loop's state at one moment, which becomes a checkpoint if a later stage of the validation fails."""

    def __init__(
        self, state: LoopState, checkpointer: Checkpointer, uploader: Uploader, coordinator: Coordinator
    ) -> None:
        self._state = state
        self._checkpointer = checkpointer
        self._uploader = uploader
        self._coordinator = coordinator
        self._step, self._stored, self._position = state.progress.step, state.to_stored(), state.position_and_end

    @contextlib.contextmanager
    def saved_on_error(self) -> Iterator[None]:
        """Wraps a stage. If it fails on any rank, all ranks store the checkpoint and raise. This is a collective."""
        try:
            yield
        except Exception as error:
            if isinstance(error, FailedElsewhere) or not isinstance(error, Stopped | PeerLost | Superseded):
                with keeping_first_error():
                    self._coordinator.any(True)
                    self._save(has_diverged=isinstance(error, NotFinite))
            raise
        if self._coordinator.any(False):
            self._save(has_diverged=False)
            raise FailedElsewhere("the validation failed in another process")

    @contextlib.contextmanager
    def saved_alone_on_error(self, holds_all_weights: bool) -> Iterator[None]:
        """Wraps the user's callbacks. A rank that fails waits for no other, since they may be in any collective."""
        try:
            yield
        except Exception as error:
            if holds_all_weights and not isinstance(error, Stopped | PeerLost | Superseded):
                self._store(is_wanted=True)
            raise

    def _save(self, has_diverged: bool) -> None:
        state = self._state
        has_earlier = state.saved_position is not None and state.saved_position[0] > position_of(0, False)
        # Weights that have diverged must not push the last good checkpoint out.
        keeps_earlier = self._coordinator.any(has_diverged and has_earlier)
        self._store(is_wanted=not keeps_earlier)
        self._coordinator.any(False)  # the first rank to exit ends the others, so all wait for the upload

    def _store(self, is_wanted: bool) -> None:
        state = self._state
        with keeping_first_error():
            if is_wanted and state.saved_position != self._position:
                self._checkpointer.save(self._step, self._stored)
            self._uploader.flush()
        state.saved_position = state.position_and_end  # so that no later save takes the validation for done
