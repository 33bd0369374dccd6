"""Reads a trial's state and scores from its run folder, which knows them better than the sweep's record."""

import re

from launcher.actions.sweeping.search import Trial
from train_entry.runs.folder import RunFolder
from train_entry.runs.status import Status

NEVER_FINITE = "its metric was never finite"

_DIVERGED = re.compile(r"\b(not|never) finite\b")


def with_state_of(trial: Trial, status: Status | None) -> Trial:
    """Returns the trial in the state that its run's status gives it.

    Only the record knows that a trial was pruned, or why one failed that stored no end of its own.
    """
    if status is None:
        return trial.replace(state="running", scores=[]) if trial.state == "succeeded" else trial
    if status.state == "succeeded":
        state, reason = ("succeeded", status.reason) if status.best else ("failed", NEVER_FINITE)
        return trial.replace(state=state, reason=reason)
    if trial.state == "pruned" or (trial.state == "failed" and status.state != "running"):
        return trial
    if status.state == "failed":
        return trial.replace(state="failed", reason=status.reason)
    return trial.replace(state="running", reason=None)


def has_diverged(trial: Trial) -> bool:
    """Returns whether a failed trial's numbers ceased to be finite. Runs repeat exactly, so they would again."""
    return bool(_DIVERGED.search(trial.reason or ""))


def scores_in(folder: RunFolder, metric: str) -> list[float]:
    """Returns the metric at each of a run's validations."""
    scores = (row.get(metric) for row in folder.iter_history() if row["split"] == "val")
    return [score for score in scores if score is not None]
