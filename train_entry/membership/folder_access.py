"""Carries out the agreement's requests to the run folder."""

import time

from train_entry.errors import Superseded
from train_entry.membership.messages import FolderView, ReadFolder
from train_entry.runs.attempts import Reset, attempt_number, new_attempt_id
from train_entry.runs.folder import RunFolder
from train_entry.runs.groups import NO_POSITION, Group, JobKey
from train_entry.runs.outcome import Outcome

# A job that has no uid cannot be told from its namesake, whose failure it must not inherit.
_OWN_FAILURE_SECONDS = 30


class FolderAccess:
    """One member's reads and writes of the run's groups."""

    def __init__(self, folder: RunFolder, job: JobKey, node: int, is_exclusive: bool, has_uid: bool) -> None:
        self._folder = folder
        self._job = job
        self._node = node
        self._is_exclusive = is_exclusive
        self._has_uid = has_uid
        self._has_read = self._has_had_group = False
        self._reset: Reset | None = None
        self._stale_attempt: str | None = None

    def read(self, request: ReadFolder) -> FolderView:
        folder = self._folder
        group, number = folder.groups.newest(), folder.groups.next_number()
        checkpoint = None
        if request.with_checkpoint:
            manifest = folder.checkpoints.to_resume().newest()
            checkpoint = manifest.position if manifest else NO_POSITION
        is_first_read, self._has_read = not self._has_read, True
        reset = folder.attempts.read_reset()
        self._check_not_superseded(group, reset)
        if group is None:
            return FolderView(None, number, checkpoint=checkpoint)

        attempt = folder.attempts.read(group.attempt)
        is_set_aside = attempt_number(group.attempt) <= reset.after
        verdict = None
        if attempt and group.job.instance == self._job.instance:
            verdict = Outcome.success() if attempt.status.state == "succeeded" else folder.fatal_outcome(attempt)
        if is_first_read and attempt and verdict:
            is_old = verdict.ending == "fatal" and time.time() - attempt.status.updated > _OWN_FAILURE_SECONDS
            if not self._has_uid and (is_old or group.job != self._job):
                self._stale_attempt = attempt.id
        is_stale = group.attempt == self._stale_attempt
        groups = folder.groups
        records = groups.node_records() if request.with_nodes else filter(None, [groups.node_record(self._node)])
        return FolderView(
            group,
            number,
            is_stale=is_stale,
            lease=attempt.status.updated if attempt else None,
            is_released=is_set_aside or (attempt is not None and not attempt.is_open),
            verdict=None if is_stale else verdict,
            checkpoint=checkpoint,
            nodes=tuple(record.member for record in records if record.instance == self._job.instance),
        )

    def propose(self, group: Group) -> FolderView:
        """Creates the group, unless another has its number or the run has ended. Returns the folder's state."""
        # A member that ends the run records that before it falls silent, so this read cannot miss it.
        view = self.read(ReadFolder(with_checkpoint=False, with_nodes=False))
        if view.verdict or view.next_number != group.number:
            return view
        if not group.attempt:
            last = max(self._folder.attempts.last_number(), attempt_number(view.group.attempt) if view.group else 0)
            group = group.replace(attempt=new_attempt_id(last + 1))
        self._folder.groups.create(group, self._is_exclusive)
        return FolderView(self._folder.groups.newest(), self._folder.groups.next_number())

    def _check_not_superseded(self, group: Group | None, reset: Reset) -> None:
        """Raises `Superseded` if the run was submitted again, so that a deleted job's pod cannot take it back."""
        is_ours = group is not None and group.job.instance == self._job.instance
        self._reset = self._reset or reset
        # The launcher changes these two fields. The run's own writer changes others, when it carries out a restart.
        is_marked_anew = (reset.after, reset.status) != (self._reset.after, self._reset.status)
        if is_marked_anew or (self._has_had_group and not is_ours):
            raise Superseded(f"{self._folder.root} was removed or given to another job, so this pod stops.")
        self._has_had_group = is_ours
