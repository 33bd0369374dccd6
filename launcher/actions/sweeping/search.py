"""Asks Optuna what to try and what to prune. Its study is built anew each time, so the trials are the only state."""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any, Literal

import optuna
from optuna.trial import FrozenTrial, TrialState

from train_entry.config.loop import Mode
from train_entry.config.sweep import Range, Sweep
from train_entry.randomness import seed_for
from train_entry.storage.records import Message, Value

_TRIALS_BEFORE_PRUNING = 3
_STATES = {"succeeded": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}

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

    def values(self, trial: Trial) -> dict[str, Any]:
        """Returns a trial's overrides of the experiment, by dotted key."""
        values = {}
        for key, drawn in trial.draws.items():
            choices = self.config.space[key]
            values[key] = drawn if isinstance(choices, Range) else choices[int(drawn)]
        return values

    def best_score(self, trial: Trial) -> float | None:
        return (max if self.mode == "max" else min)(filter(math.isfinite, trial.scores), default=None)

    def wants_more(self, trials: Sequence[Trial]) -> bool:
        """Returns whether the sweep may have another trial, and the space has values that no trial had."""
        combinations = self.config.combinations
        is_exhausted = combinations is not None and len(set(map(self._signature, trials))) >= combinations
        return len(trials) < self.config.trial_limit and not is_exhausted

    def next_trial(self, trials: Sequence[Trial]) -> Trial:
        """Returns a trial whose values are new. Runs repeat exactly, so the same values have nothing more to tell."""
        number, tried = len(trials), set(map(self._signature, trials))
        if self.config.sampler != "grid":
            kind = optuna.samplers.TPESampler if self.config.sampler == "tpe" else optuna.samplers.RandomSampler
            sampler = kind(seed=seed_for(self.seed, "trial", number) % 2**32)
            sampled = Trial(number=number, draws=self._study(trials, sampler).ask(self.space).params)
            if self._signature(sampled) not in tried or self.config.combinations is None:
                return sampled
        in_order = (Trial(number=number, draws=self._combination(index)) for index in itertools.count())
        return next(trial for trial in in_order if self._signature(trial) not in tried)

    def _signature(self, trial: Trial) -> str:
        return json.dumps(self.values(trial), sort_keys=True)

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


def _distribution(choices: Range | list[Any]) -> optuna.distributions.BaseDistribution:
    if isinstance(choices, list):  # by index, since Optuna takes no lists or maps as choices
        return optuna.distributions.CategoricalDistribution(range(len(choices)))
    if isinstance(choices.min, int) and isinstance(choices.max, int):
        return optuna.distributions.IntDistribution(choices.min, choices.max, choices.log)
    return optuna.distributions.FloatDistribution(choices.min, choices.max, choices.log)
