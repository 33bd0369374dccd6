"""Carries out the agreement's requests to the run folder."""

import time

from train_entry.errors import Superseded
from train_entry.membership.messages import FolderView, Look
from train_entry.runs.attempts import Reset, attempt_number, new_attempt_id
from train_entry.runs.folder import RunFolder
from train_entry.runs.groups import NO_POSITION, Group, JobKey
from train_entry.runs.outcome import Outcome

# A job that has no uid cannot be told from its namesake, whose failure it must not inherit.
_OWN_FAILURE_SECONDS = 30


class FolderAccess:
    """One member's reads and writes of the run's groups."""

    def __init__(self, folder: RunFolder, job: JobKey, node: int, is_fenced: bool, has_uid: bool) -> None:
        self._folder = folder
        self._job = job
        self._node = node
        self._is_fenced = is_fenced
        self._has_uid = has_uid
        self._has_looked = self._has_had_group = False
        self._reset: Reset | None = None
        self._void_attempt: str | None = None

    def look(self, request: Look) -> FolderView:
        folder = self._folder
        group, number = folder.groups.newest(), folder.groups.next_number()
        checkpoint = None
        if request.with_checkpoint:
            manifest = folder.checkpoints.to_resume().newest()
            checkpoint = manifest.position if manifest else NO_POSITION
        is_first_look, self._has_looked = not self._has_looked, True
        reset = folder.attempts.read_reset()
        self._check_not_superseded(group, reset)
        if group is None:
            return FolderView(None, number, checkpoint=checkpoint)

        attempt = folder.attempts.read(group.attempt)
        is_set_aside = attempt_number(group.attempt) <= reset.after
        verdict = None
        if attempt and group.job.instance == self._job.instance:
            verdict = Outcome.success() if attempt.status.state == "succeeded" else folder.fatal_outcome(attempt)
        if is_first_look and attempt and verdict:
            is_old = verdict.ending == "fatal" and time.time() - attempt.status.updated > _OWN_FAILURE_SECONDS
            if not self._has_uid and (is_old or group.job != self._job):
                self._void_attempt = attempt.id
        is_void = group.attempt == self._void_attempt
        seats = folder.groups.seats() if request.with_seats else filter(None, [folder.groups.seat(self._node)])
        return FolderView(
            group,
            number,
            is_void=is_void,
            lease=attempt.status.updated if attempt else None,
            is_released=is_set_aside or (attempt is not None and not attempt.is_open),
            verdict=None if is_void else verdict,
            checkpoint=checkpoint,
            seats=tuple(seat.member for seat in seats if seat.instance == self._job.instance),
        )

    def propose(self, group: Group) -> FolderView:
        """Creates the group, unless another has its number or the run has ended. Returns what then holds."""
        plain_look = Look(with_checkpoint=False, with_seats=False)
        # A member that ends the run records that before it falls silent, so this look cannot miss it.
        view = self.look(plain_look)
        if view.verdict or view.next_number != group.number:
            return view
        if not group.attempt:
            last = max(self._folder.attempts.last_number(), attempt_number(view.group.attempt) if view.group else 0)
            group = group.replace(attempt=new_attempt_id(last + 1))
        self._folder.groups.create(group, self._is_fenced)
        return FolderView(self._folder.groups.newest(), self._folder.groups.next_number())

    def _check_not_superseded(self, group: Group | None, reset: Reset) -> None:
        """Keeps a pod of a deleted job, which wakes up, from taking the run back once its successor has stopped."""
        is_ours = group is not None and group.job.instance == self._job.instance
        self._reset = self._reset or reset
        # The launcher changes these two fields. The run's own writer changes others, when it carries out a restart.
        is_marked_anew = (reset.after, reset.status) != (self._reset.after, self._reset.status)
        if is_marked_anew or (self._has_had_group and not is_ours):
            raise Superseded(f"{self._folder.root} was removed or given to another job, so this pod stops.")
        self._has_had_group = is_ours
