"""The record of a sweep, `sweep.json`."""

import json
from typing import Any

from launcher.actions.sweeping import TRIALS
from launcher.actions.sweeping.search import Trial
from train_entry.config.sweep import Sweep
from train_entry.runs.attempts import Owner
from train_entry.runs.folder import RunRecord
from train_entry.storage import Location
from train_entry.storage.records import Record

_MAY_GROW = ("sweep.seeds", "sweep.variants")


class SweepRecord(Record):
    """What makes this the same sweep, its trials, and who runs it now."""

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
        """Takes the seeds and variants of `base`, where those only add to the stored ones."""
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
