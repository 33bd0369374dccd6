"""Runs each setting of a sweep's space for each of its variants and seeds."""

import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from launcher.actions.sweeping.search import Search, Trial
from train_entry.config.sweep import CONSTANT_CONTROLS, variant_sets

_VARIANT, _SEED = "sweep.variants", "sweep.seeds"
"""The draws that hold a trial's variant, by its index, and its seed. No key of a space can have these names."""


class RepeatedSearch(Search):
    """A search whose sampler sees one score for each setting: the best variant's mean over the seeds."""

    def variant(self, trial: Trial) -> str | None:
        return list(self.config.variants or ())[int(trial.draws[_VARIANT])] if _VARIANT in trial.draws else None

    def seed_of(self, trial: Trial) -> int | None:
        return int(trial.draws[_SEED]) if _SEED in trial.draws else None

    def setting(self, trial: Trial) -> dict[str, Any]:
        """Returns the values of the space that apply. A variant's own keys win, and a constant has only data keys."""
        own = self._keys_of_variant(trial)
        is_constant = own.get("model.control") in CONSTANT_CONTROLS
        drawn = super().values(trial.replace(draws=_of_space(trial)))
        return {
            key: value
            for key, value in drawn.items()
            if not variant_sets(own, key) and (key.startswith("data.") or not is_constant)
        }

    def values(self, trial: Trial) -> dict[str, Any]:
        """Returns a trial's overrides. A map comes before the keys inside it, which it would otherwise replace."""
        seed = self.seed_of(trial)
        values = self.setting(trial) | self._keys_of_variant(trial) | ({} if seed is None else {"seed": seed})
        maps = {key: value for key, value in values.items() if any(other.startswith(f"{key}.") for other in values)}
        return dict(sorted(maps.items())) | values

    def is_control(self, trial: Trial) -> bool:
        return bool(self.values(trial).get("model.control"))

    def groups(self, trials: Sequence[Trial]) -> list[list[Trial]]:
        """Returns the trials that differ only in their seeds together, in the order of the variants and the space."""
        found: dict[str, list[Trial]] = {}
        for trial in sorted(trials, key=lambda each: (each.draws.get(_VARIANT, 0), list(_of_space(each).values()))):
            name = json.dumps([self.variant(trial), self.setting(trial)], sort_keys=True)
            found.setdefault(name if self.config.repeats else str(trial.number), []).append(trial)
        return list(found.values())

    def mean_score(self, group: Sequence[Trial]) -> float | None:
        scores = [score for trial in group if (score := self.best_score(trial)) is not None]
        return statistics.fmean(scores) if scores else None

    def ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        """Returns the trials by their groups' means. Controls, and groups that did not all succeed, come last."""

        def rank(group: Sequence[Trial]) -> tuple[Any, ...]:
            score, sign = self.mean_score(group), -1 if self.mode == "max" else 1
            succeeded = [trial.state == "succeeded" for trial in group]
            order = self.is_control(group[0]), not any(succeeded), not all(succeeded), score is None
            return *order, sign * (score or 0), group[0].number

        groups = sorted(self.groups(trials), key=rank)
        return [trial for group in groups for trial in sorted(group, key=lambda each: each.state != "succeeded")]

    def wants_more(self, trials: Sequence[Trial]) -> bool:
        if not self.config.repeats:
            return super().wants_more(trials)
        settings = self._settings(trials)
        return any(self._missing(settings, trials)) or self._sampler.wants_more(settings)

    def next_trial(self, trials: Sequence[Trial]) -> Trial:
        if not self.config.repeats:
            return super().next_trial(trials)
        settings = self._settings(trials)
        missing = next(self._missing(settings, trials), None)
        return missing or next(self._missing([self._sampler.next_trial(settings)], trials))

    @property
    def _sampler(self) -> Search:
        return Search(self.config, self.mode, self.seed)

    def _keys_of_variant(self, trial: Trial) -> dict[str, Any]:
        name = self.variant(trial)
        return {} if name is None else (self.config.variants or {})[name]

    def _settings(self, trials: Sequence[Trial]) -> list[Trial]:
        """Returns one trial for each setting that was drawn, as the sampler is to see it."""
        by_draws: dict[str, list[Trial]] = {}
        for trial in trials:
            by_draws.setdefault(json.dumps(_of_space(trial), sort_keys=True), []).append(trial)
        settings = []
        for number, own in enumerate(by_draws.values()):
            groups = [group for group in self.groups(own) if not self.is_control(group[0])]
            whole = [group for group in groups if all(trial.state == "succeeded" for trial in group)]
            scores = [score for score in map(self.mean_score, whole) if score is not None]
            state = "succeeded" if scores else "running"
            settings.append(Trial(number=number, draws=_of_space(own[0]), state=state, scores=scores))
        return settings

    def _missing(self, settings: Sequence[Trial], trials: Sequence[Trial]) -> Iterator[Trial]:
        tried = {self._identity(trial) for trial in trials}
        variants = [{_VARIANT: index} for index in range(len(self.config.variants or ()))] or [{}]
        seeds = [{_SEED: seed} for seed in self.config.seeds or ()] or [{}]
        for setting, variant, seed in itertools.product(settings, variants, seeds):
            trial = Trial(number=len(trials), draws=setting.draws | variant | seed)
            if self._identity(trial) not in tried:
                yield trial

    def _identity(self, trial: Trial) -> str:
        return json.dumps([self.variant(trial), self.values(trial)], sort_keys=True)


def _of_space(trial: Trial) -> dict[str, int | float]:
    return {key: value for key, value in trial.draws.items() if key not in (_VARIANT, _SEED)}
