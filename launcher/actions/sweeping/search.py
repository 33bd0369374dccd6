"""Chooses a sweep's trials: Optuna draws each setting of the space, which is then run for each variant and seed.

Optuna's study is built anew each time, so the trials are the only state.
"""

import itertools
import json
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import optuna
from optuna.trial import FrozenTrial, TrialState

from train_entry.config.loop import Mode
from train_entry.config.sweep import CONSTANT_CONTROLS, Range, Sweep, variant_sets
from train_entry.randomness import seed_for
from train_entry.storage.records import Message, Value

_TRIALS_BEFORE_PRUNING = 3
_STATES = {"succeeded": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_VARIANT, _SEED = "sweep.variants", "sweep.seeds"
"""The draws that hold a trial's variant, by its index, and its seed. No key of a space can have these names."""

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Trial(Value):
    """One trial of a sweep, as `sweep.json` stores it."""

    number: int
    draws: dict[str, int | float]
    """The value drawn for each key that has a range, and the index drawn for each that has a list."""
    state: Literal["running", "succeeded", "pruned", "failed"] = "running"
    scores: list[float] = []
    """The metric at each validation."""
    reason: Message | None = None


class Search:
    """The sampler and the pruner of one sweep, as functions of its trials so far."""

    def __init__(self, config: Sweep, mode: Mode, seed: int) -> None:
        self.config = config
        self.mode = mode
        self.seed = seed
        self.space = {key: _distribution(choices) for key, choices in config.space.items()}

    def variant(self, trial: Trial) -> str | None:
        return list(self.config.variants or ())[int(trial.draws[_VARIANT])] if _VARIANT in trial.draws else None

    def seed_of(self, trial: Trial) -> int | None:
        return int(trial.draws[_SEED]) if _SEED in trial.draws else None

    def setting(self, trial: Trial) -> dict[str, Any]:
        """Returns the values of the space that apply. A variant's own keys win, and a constant has only data keys."""
        own = self._keys_of_variant(trial)
        is_constant = own.get("model.control") in CONSTANT_CONTROLS
        return {
            key: value
            for key, value in self._drawn_values(trial).items()
            if not variant_sets(own, key) and (key.startswith("data.") or not is_constant)
        }

    def values(self, trial: Trial) -> dict[str, Any]:
        """Returns a trial's overrides. A map comes before the keys inside it, which it would otherwise replace."""
        seed = self.seed_of(trial)
        values = self.setting(trial) | self._keys_of_variant(trial) | ({} if seed is None else {"seed": seed})
        maps = {key: value for key, value in values.items() if any(other.startswith(f"{key}.") for other in values)}
        return dict(sorted(maps.items())) | values

    def best_score(self, trial: Trial) -> float | None:
        return (max if self.mode == "max" else min)(filter(math.isfinite, trial.scores), default=None)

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

    def ranked(self, trials: Sequence[Trial], loss_of: Callable[[Trial], float]) -> list[Trial]:
        """Returns the trials by their groups' means, and those that tie by their mean losses.

        Controls, and groups that did not all succeed, come last.
        """

        def rank(group: Sequence[Trial]) -> tuple[Any, ...]:
            score, sign = self.mean_score(group), -1 if self.mode == "max" else 1
            succeeded = [trial.state == "succeeded" for trial in group]
            order = self.is_control(group[0]), not any(succeeded), not all(succeeded), score is None
            return *order, sign * (score or 0), statistics.fmean(map(loss_of, group)), group[0].number

        groups = sorted(self.groups(trials), key=rank)
        return [trial for group in groups for trial in sorted(group, key=lambda each: each.state != "succeeded")]

    def wants_more(self, trials: Sequence[Trial]) -> bool:
        """Returns whether a setting still lacks a trial, or the sweep may draw a setting that it has not had."""
        settings, combinations = self._settings(trials), self.config.combinations
        if any(self._missing(settings, trials)):
            return True
        is_exhausted = combinations is not None and len(set(map(self._signature, settings))) >= combinations
        return len(settings) < self.config.trial_limit and not is_exhausted

    def next_trial(self, trials: Sequence[Trial]) -> Trial:
        """Returns the next variant or seed of a setting that was drawn, or else the first trial of a new one."""
        if not self.config.repeats:
            return self._next_setting(trials)
        settings = self._settings(trials)
        missing = next(self._missing(settings, trials), None)
        return missing or next(self._missing([self._next_setting(settings)], trials))

    def _next_setting(self, settings: Sequence[Trial]) -> Trial:
        """Draws values that are new. Runs repeat exactly, so the same values have nothing more to tell."""
        number, tried = len(settings), set(map(self._signature, settings))
        if self.config.sampler != "grid":
            kind = optuna.samplers.TPESampler if self.config.sampler == "tpe" else optuna.samplers.RandomSampler
            sampler = kind(seed=seed_for(self.seed, "trial", number) % 2**32)
            sampled = Trial(number=number, draws=self._study(settings, sampler).ask(self.space).params)
            if self._signature(sampled) not in tried or self.config.combinations is None:
                return sampled
        in_order = (Trial(number=number, draws=self._combination(index)) for index in itertools.count())
        return next(trial for trial in in_order if self._signature(trial) not in tried)

    def _drawn_values(self, trial: Trial) -> dict[str, Any]:
        values = {}
        for key, drawn in _of_space(trial).items():
            choices = self.config.space[key]
            values[key] = drawn if isinstance(choices, Range) else choices[int(drawn)]
        return values

    def _signature(self, trial: Trial) -> str:
        return json.dumps(self._drawn_values(trial), sort_keys=True)

    def _keys_of_variant(self, trial: Trial) -> dict[str, Any]:
        name = self.variant(trial)
        return {} if name is None else (self.config.variants or {})[name]

    def _settings(self, trials: Sequence[Trial]) -> list[Trial]:
        """Returns what the sampler sees: a trial for each setting, with the best variant's mean over the seeds."""
        if not self.config.repeats:
            return list(trials)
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

    def _combination(self, index: int) -> dict[str, int | float]:
        """Returns the draws at an index of the grid, in which the last key changes fastest."""
        draws: dict[str, int | float] = {}
        for key, choices in reversed(self.config.space.items()):
            if isinstance(choices, Range):
                index, offset = divmod(index, int(choices.max - choices.min) + 1)
                draws[key] = choices.min + offset
            else:
                index, draws[key] = divmod(index, len(choices))
        return {key: draws[key] for key in self.config.space}

    def should_prune(self, trial: Trial, trials: Sequence[Trial]) -> bool:
        if not (self.config.prune and trial.scores):
            return False
        pruner = optuna.pruners.MedianPruner(n_startup_trials=_TRIALS_BEFORE_PRUNING)
        return pruner.prune(self._study(trials, optuna.samplers.RandomSampler()), self._frozen(trial))

    def _study(self, trials: Sequence[Trial], sampler: optuna.samplers.BaseSampler) -> optuna.Study:
        study = optuna.create_study(direction="maximize" if self.mode == "max" else "minimize", sampler=sampler)
        study.add_trials(self._frozen(trial) for trial in trials if trial.state in _STATES)
        return study

    def _frozen(self, trial: Trial) -> FrozenTrial:
        state = _STATES.get(trial.state, TrialState.RUNNING)
        return optuna.trial.create_trial(
            state=state,
            value=self.best_score(trial) if state == TrialState.COMPLETE else None,
            params=dict(trial.draws),
            distributions=self.space,
            intermediate_values=dict(enumerate(trial.scores)),
        )


def _of_space(trial: Trial) -> dict[str, int | float]:
    return {key: value for key, value in trial.draws.items() if key not in (_VARIANT, _SEED)}


def _distribution(choices: Range | list[Any]) -> optuna.distributions.BaseDistribution:
    if isinstance(choices, list):  # by index, since Optuna takes no lists or maps as choices
        return optuna.distributions.CategoricalDistribution(range(len(choices)))
    if isinstance(choices.min, int) and isinstance(choices.max, int):
        return optuna.distributions.IntDistribution(choices.min, choices.max, choices.log)
    return optuna.distributions.FloatDistribution(choices.min, choices.max, choices.log)
