"""A job of two pods whose workers are real and whose supervisors are a script, so that it starts in a moment."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.processes import on_ranks
from tests.support.training import folder_of
from train_entry import load_experiment
from train_entry.checkpointing.checkpointer import Checkpointer
from train_entry.distributed import process_group
from train_entry.errors import Stopped
from train_entry.runs.attempts import Owner, new_attempt_id
from train_entry.runs.claim import Claim
from train_entry.runs.outcome import Outcome
from train_entry.runs.starting.inputs import input_stamps
from train_entry.supervision.control import Assignment, Control, Place, WorkerChannel, WorkerConfig
from train_entry.supervision.topology import Topology
from train_entry.training.starting.member import train_as_member
from train_entry.training.starting.session import MemberSession


def train_with_a_newcomer(values, steps, procs=1, watching=contextlib.nullcontext):
    """Goes on with a stored run. A newcomer replaces the second pod at the first of the two `steps`, until the second.

    Returns, for each of the newcomer's workers, whether it read a checkpoint, and what `watching()` gave it.
    """
    store, last = process_group.host_store(), folder_of(values["output"]).attempts.last_number()
    first = Place(group=1, attempt_id=new_attempt_id(last + 1), world_size=2 * procs, store_port=store.port)
    # As in a real job, a group that starts from a checkpoint is a new attempt.
    attempt_id = new_attempt_id(last + 2) if values["train"].get("shard") == "all" else first.attempt_id
    script = list(zip([first, first.replace(group=2, attempt_id=attempt_id)], steps, strict=True))
    return on_ranks(2 * procs, _worker, values, script, watching, per_node=procs)[procs:]


class _ScriptedSession(MemberSession):
    """Takes each place of the script in turn, and pauses at its step. The first worker of all holds the claim."""

    def __init__(self, channel, experiment, script):
        super().__init__(channel, timeout_seconds=200)
        self._experiment, self._script = experiment, list(script)
        self._last_step = self.claim = None

    def next_place(self, position, meanwhile):
        assert self._last_step in (None, self.heartbeat.stats.step)
        if not self._script:
            return None
        place, self._last_step = self._script.pop(0)
        if self.heartbeat.stats.rank == 0 and not (self.claim and self.attempt_id == place.attempt_id):
            if self.claim:
                self.claim.abandon()
            self.claim = Claim(self._experiment, Owner.this_process(), nodes=2, attempt_id=place.attempt_id)
        return place

    def should_pause(self):
        return self.heartbeat.stats.step >= self._last_step

    def break_group(self, error):
        raise AssertionError("the group broke") from error


def _worker(values, script, watching):
    procs = int(os.environ["LOCAL_WORLD_SIZE"])
    node, local_rank = divmod(int(os.environ["RANK"]), procs)
    script = [(place.replace(first_rank=node * procs), step) for place, step in script]
    if node == 0:
        if claim := _live(values, Topology(procs, 2, node), local_rank, script).claim:
            claim.release(Outcome.of_error(Stopped()))
        return None
    process_group.disconnect(_live(values, Topology(procs, 2, node), local_rank, script[:1]).ranks)
    with mock.patch.object(Checkpointer, "load", autospec=True, side_effect=Checkpointer.load) as load:
        with watching() as seen:
            _live(values, Topology(procs, 2, node), local_rank, script[1:])
        return load.called, seen


def _live(values, topology, local_rank, script):
    """Loads as a new worker does, and trains as the script says. Returns the session."""
    experiment, folder = load_experiment(values), Path(tempfile.mkdtemp(dir=Path(values["output"]).parent))
    config = WorkerConfig(
        experiment=values,
        record=folder_of(values["output"]).record(),
        input_stamps=input_stamps(experiment),
        topology=topology,
        supervisor_pid=os.getppid(),
        show_steps=False,
    )
    Control(folder, config).assign(Assignment(job_has_trained=script[0][0].group > 1))
    session = _ScriptedSession(WorkerChannel(folder, local_rank), experiment, script)
    train_as_member(experiment, session)
    return session
