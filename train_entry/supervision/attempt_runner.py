"""Runs a single node's workers for one attempt. It turns what happens into events, and does as `decide` says."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from train_entry.console import log
from train_entry.errors import PodtrainError
from train_entry.runs.folder import RunFolder
from train_entry.runs.outcome import Outcome
from train_entry.supervision import decisions
from train_entry.supervision.control import Assignment, Control
from train_entry.supervision.decisions import Action, AttemptState, Event, Node
from train_entry.supervision.reporting.attempt_log import AttemptLog
from train_entry.supervision.reporting.display import progress_bar
from train_entry.supervision.signals import Signals
from train_entry.supervision.takeover_watcher import TakeoverWatcher
from train_entry.supervision.torchrun import Torchrun

_POLL_SECONDS = 0.1


class AttemptRunner:
    """Watches a torchrun that has just been started, until its workers are done or must be killed."""

    def __init__(self, node: Node, folder: RunFolder, attempt_id: str, torchrun: Torchrun, signals: Signals) -> None:
        self._node = node
        self._torchrun = torchrun
        self._control: Control = torchrun.control
        self._signals = signals
        self._log = AttemptLog(folder.logs, attempt_id, node.index)
        self._watcher = TakeoverWatcher(folder.attempts, attempt_id)
        self._state = AttemptState()

    def run(self) -> Outcome:
        """Returns how the attempt ended on this node. Raises `Superseded` if another writer has the run."""
        with self._log.kept():
            self._watcher.start()
            try:
                self._watch()
            finally:
                self._torchrun.end(self._log.relay)
            self._note(self._new_signals())
            outcome = decisions.attempt_outcome(self._node, self._state, self._torchrun.outcome())
            outcome = self._signals.explain(outcome)
            self._log.keep(f"{outcome.ending}: {outcome.reason}" if outcome.reason else outcome.ending)
            with contextlib.suppress(PodtrainError):  # the outcome says more than a store that cannot be read
                self._watcher.finish()
        if takeover := self._watcher.superseded:
            self._note(iter([*self._new_signals(), decisions.TakenOver()]))
            if decisions.has_lost_the_run(self._state):
                raise takeover
        return outcome

    def _watch(self) -> None:
        with progress_bar() as redraw:
            while not self._torchrun.is_over():
                self._log.relay(self._torchrun.new_output())
                redraw(next(iter(self._control.stats()), None))
                for event in self._events():
                    node = replace(self._node, grace_seconds=self._signals.grace_seconds(self._node.grace_seconds))
                    self._state, actions = decisions.decide(node, self._state, event, time.monotonic())
                    if Action.KILL_WORKERS in actions:
                        return
                    self._carry_out(actions)
                time.sleep(_POLL_SECONDS)

    def _events(self) -> Iterator[Event]:
        """Yields what holds now, the most telling first, since the first cause of a stop is the one that is kept."""
        yield from self._new_signals()
        if failure := self._torchrun.failure():
            yield decisions.WorkerFailed(failure)
        if self._watcher.superseded:
            yield decisions.TakenOver()
        yield decisions.Tick(self._torchrun.has_work_to_save())

    def _new_signals(self) -> Iterator[Event]:
        return map(decisions.SignalReceived, self._signals.received[len(self._state.signals) :])

    def _note(self, events: Iterator[Event]) -> None:
        """Takes in events that came after the workers ended, when there is nothing left to do about them."""
        for event in events:
            self._state, _ = decisions.decide(self._node, self._state, event, time.monotonic())

    def _carry_out(self, actions: list[Action]) -> None:
        if Action.FREE_SURVIVORS in actions:
            self._control.assign(Assignment(last_group_aborted=0))
            self._torchrun.kill_frozen()
        if Action.REQUEST_STOP in actions:
            self._control.request_stop()
        if Action.ANNOUNCE_EVICTION in actions:
            log.info("Stopping at the next step, with a checkpoint.")
            self._watcher.announcement = self._signals.cause or self._state.stop_cause
