"""What is stored of a sweep: its record, `sweep.json`, and each trial's state and scores in its run folder."""

import json
import math
import re
from typing import Any

from launcher.actions.sweeping import TRIALS
from launcher.actions.sweeping.search import Trial
from train_entry.config.sweep import Sweep
from train_entry.runs.attempts import Owner
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.status import Status
from train_entry.storage import Location
from train_entry.storage.records import Record

NEVER_FINITE = "its metric was never finite"

_DIVERGED = re.compile(r"\b(not|never) finite\b")
_MAY_GROW = ("sweep.seeds", "sweep.variants")


class SweepRecord(Record):
    """The content of `sweep.json`: the sweep's identity, its trials, and the process that runs it now."""

    format: int = 2
    base: RunRecord
    trials: list[Trial]
    owner: Owner | None
    updated: float
    guarded_for: str | None = None
    """Who began the sweep, if a site's guard was on."""

    @property
    def config(self) -> Sweep:
        """The keys of the `sweep` section that give the trials their meaning."""
        identity = self.base.identity
        seeds, variants = (json.loads(identity.get(key, "null")) for key in _MAY_GROW)
        space = json.loads(identity["sweep.space"])
        return Sweep.model_validate({"space": space, "seeds": seeds, "variants": variants and dict(variants)})

    def extended_to(self, base: RunRecord) -> "SweepRecord":
        """Returns the record with the seeds and variants of `base`, where those only add to the stored ones."""
        identity = dict(self.base.identity)
        for key in _MAY_GROW:
            if key in identity and key in base.identity:
                old, new = json.loads(identity[key]), json.loads(base.identity[key])
                identity[key] = base.identity[key] if new[: len(old)] == old else identity[key]
        return self.replace(base=self.base.replace(identity=identity))


def identity_of(config: Sweep) -> dict[str, Any]:
    """Returns what a sweep adds to the identity of its experiment."""
    lists = zip(_MAY_GROW, (config.seeds, list((config.variants or {}).items())), strict=True)
    own = {"sweep.space": json.dumps(config.model_dump()["space"]), "sweep.sampler": config.sampler}
    return own | {key: json.dumps(values) for key, values in lists if values}


def trial_output(sweep: Location, trial: Trial) -> Location:
    return sweep / TRIALS / f"{trial.number:03d}"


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


def best_loss_in(folder: RunFolder) -> float:
    """Returns the validation loss of a run's best model, which is infinite if there is none."""
    loss = folder.models.current().metrics.get("loss")
    return math.inf if loss is None else loss


def scores_in(folder: RunFolder, metric: str) -> list[float]:
    """Returns the metric at each of a run's validations."""
    scores = (row.get(metric) for row in folder.iter_history() if row["split"] == "val")
    return [score for score in scores if score is not None]
