"""Stores when a job began, for `cluster.deadline_seconds`. The time lies in the run folder, and outlasts any pod."""

import json
import time

from train_entry.runs.attempts import CLAIM_SECONDS
from train_entry.runs.folder import RunFolder
from train_entry.storage.records import Record, digest


class Clock(Record):
    """The record of when the first pod of a submission started."""

    format: int = 1
    submission: str
    """A digest of the job's uid and the launcher's last mark."""
    started: float


def submission_start(folder: RunFolder, job_uid: str) -> float:
    """Returns the Unix time at which the job's first pod started. That pod stores it."""
    folder.check_is_ours()
    reset, file = folder.attempts.read_reset(), folder.root / "clock.json"
    submission = digest(json.dumps([job_uid, reset.after, reset.status and reset.status.updated]).encode())[:16]
    clock, status = Clock.read(file), folder.status()
    # A job with no uid that kubectl has made again differs from its namesake only in that the run had failed.
    has_failed = status and status.state == "failed" and time.time() - status.updated > CLAIM_SECONDS / 2
    if clock is None or clock.submission != submission or (has_failed and status and status.updated > clock.started):
        clock = Clock(submission=submission, started=time.time())
        clock.write(file)
    return clock.started
