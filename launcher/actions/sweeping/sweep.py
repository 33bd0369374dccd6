"""Runs a sweep's trials until all are done. It goes on from `sweep.json` and the trials' run folders."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from launcher.actions.sweeping import SWEEP_FILE, TRIALS
from launcher.actions.sweeping.comparability import (
    SharedInputs,
    check_same_rules,
    warn_of_changed_scorer,
    with_choice_of,
)
from launcher.actions.sweeping.record import (
    NEVER_FINITE,
    SweepRecord,
    best_loss_in,
    has_diverged,
    identity_of,
    scores_in,
    trial_output,
    with_state_of,
)
from launcher.actions.sweeping.runners import Runner
from launcher.actions.sweeping.search import Search, Trial
from train_entry.config.experiment import Experiment, cache_of
from train_entry.config.sweep import Range
from train_entry.console import log
from train_entry.errors import InputError, Refused, listed
from train_entry.runs.attempts import CLAIM_SECONDS, Owner
from train_entry.runs.build_settings import BuildSettings
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.starting.identity import changed_keys, check_same_run, identify
from train_entry.runs.starting.pinning import with_lenient_reading, with_lora_lr_of, with_precision_of
from train_entry.runs.status import Status
from train_entry.storage import Location
from train_entry.tasks.registry import spec_of
from train_entry.tasks.specs import mode_of

Load = Callable[[Mapping[str, Any]], Experiment]
"""A function that returns the sweep's experiment with more overrides."""

POLL_SECONDS = 0.5
_MAX_STARTS = 3


class Sweeper:
    """The driver of one sweep. Creating it checks the space, the data and the output."""

    def __init__(self, load: Load, guarded_for: str | None = None) -> None:
        self._load = load
        self._file = load({}).output / SWEEP_FILE
        stored = SweepRecord.read(self._file)
        self._build = stored.base.build if stored else BuildSettings()
        self.base = self.load({})
        if self.base.sweep is None:
            raise InputError("The experiment has no `sweep` section. Add one, with a `space`, `seeds` or `variants`.")
        self._cache = cache_of(self.base)
        self.config, spec = self.base.sweep, spec_of(self.base)
        self.search = Search(self.config, mode_of(spec), self.base.seed)
        for key, choices in self.config.space.items():
            for value in (choices.min, choices.max) if isinstance(choices, Range) else choices:
                self._check_loads({key: value}, "sweep.space")
        for name, keys in (self.config.variants or {}).items():
            self._check_loads(keys, f"sweep.variants.{name}")
        countable = {key: values for key, choices in self.config.space.items() if (values := _countable(choices))}
        self._shared_overrides = spec.sweep_overrides(countable)
        spec.check_data(spec.splits())

        self._record = self._admit(guarded_for)
        self._inputs = SharedInputs(self._record.base)
        self._running: dict[int, Experiment] = {}
        self._starts: dict[int, int] = {}
        self._earlier_failures: dict[int, Status] = {}
        self.trials = [self._as_stored(trial) for trial in self._record.trials]
        self._check_swept_inputs()
        self._check_same_rules()
        if self._is_unfinished() and not self._record.base.is_from_this_version:
            log.warning(
                "Another version of podtrain began this sweep, and its trials keep their scores. If CHANGELOG.md names "
                "a change to this task's training or metrics, remove those trials' folders, and they run again."
            )

    def load(self, overrides: Mapping[str, Any]) -> Experiment:
        """Returns the sweep's experiment with more overrides. It reads and computes as the first trials did."""
        experiment = with_lora_lr_of(with_lenient_reading(self._load(overrides), self._build), self._build)
        return with_precision_of(experiment, self._build)

    def run(self, runner: Runner) -> None:
        """Starts and polls trials until none runs and the search wants no more. Earlier failures get another start."""
        for trial in self.trials:
            if trial.state == "failed" and not has_diverged(trial):
                log.info("Trial %d starts again. It had failed: %s", trial.number, trial.reason)
                self.trials[trial.number] = trial.replace(state="running", reason=None)
        try:
            while self._has_work():
                before = list(self.trials)
                for number, experiment in list(self._running.items()):
                    self._update_trial(runner, self.trials[number], experiment, runner.poll(experiment))
                self._start_trials(runner)
                if self.trials != before or time.time() - self._record.updated > CLAIM_SECONDS / 6:
                    self._save()
                time.sleep(POLL_SECONDS)
        finally:
            runner.close()
            self._save(done=True)

    def ranking(self) -> list[dict[str, Any]]:
        """Returns a row for each trial, finished ones first and by score, and writes the best to `best.yaml`."""
        runs = {trial.number: RunFolder(self._output(trial)) for trial in self.trials}
        ranked = self.search.ranked(self.trials, lambda trial: best_loss_in(runs[trial.number]))
        if scorer := self.base.validation.choosing_scorer:
            warn_of_changed_scorer(scorer, runs.values())
        if ranked[0].state == "succeeded":
            naming = {"sweep": None, "output": self.base.output / "best-run", "data.cache": self._cache}
            (self.base.output / "best.yaml").write(self.load(self.search.values(ranked[0]) | naming).to_yaml())
        return [
            {
                "trial": trial.number,
                "variant": self.search.variant(trial),
                "state": trial.state,
                "score": self.search.best_score(trial),
                "keys": self.search.values(trial),
                "output": self._output(trial).url,
                "reason": trial.reason,
            }
            for trial in ranked
        ]

    def _check_loads(self, overrides: Mapping[str, Any], blamed_key: str) -> None:
        try:
            self._load(overrides)
        except InputError as error:
            raise InputError(f"{blamed_key}: {str(error).removeprefix('--set: ')}") from None

    def _output(self, trial: Trial) -> Location:
        return trial_output(self.base.output, trial)

    def _admit(self, guarded_for: str | None) -> SweepRecord:
        """Returns the stored record or a new one, and refuses an output that is not this sweep's."""
        stored = SweepRecord.read(self._file)
        if stored is None and (self._file.exists() or (self.base.output / TRIALS).names()):
            raise Refused(f"{self._file} is missing or damaged. Restore it, or choose another output.")
        if stored is None and (best := self.base.output / "best.yaml").exists():
            raise Refused(f"{best} is not from a sweep, and this one would replace it. Choose another output.")
        base = identify(self.base, stored.base.revisions if stored else {})
        base.identity.update(identity_of(self.config))
        if stored is None:
            return SweepRecord(base=base, trials=[], owner=None, updated=0, guarded_for=guarded_for)
        if stored.owner and time.time() - stored.updated < CLAIM_SECONDS and not stored.owner.is_dead():
            raise Refused(f"{self.base.output} is being swept by {stored.owner}. Stop that first.")
        stored = stored.extended_to(base)
        if changed := changed_keys(stored.base, base):
            raise Refused(f"{self.base.output} holds a sweep that differs in {listed(changed)}. Choose another output.")
        return stored

    def _as_stored(self, trial: Trial) -> Trial:
        """Returns a trial as its run folder has it, and refuses one that cannot be ranked with the others."""
        folder = RunFolder(self._output(trial))
        status = folder.status()
        found = with_state_of(trial, status)
        if trial.state == "succeeded" and status is None:
            log.info("Trial %d is no longer in %s, and runs again.", trial.number, folder.root)
        if status and (status.best or folder.has_results()):
            self._add_run(trial, folder)
            if found.state != trial.state or (status.best and status.best.value not in trial.scores):
                found = found.replace(scores=scores_in(folder, self.base.validation.metric))
                if found.state == "succeeded":
                    self._check_is_the_trial(trial, folder)
        return found

    def _add_run(self, trial: Trial, folder: RunFolder) -> None:
        """Refuses a trial with other inputs or another precision. The first precision that one chose is the sweep's."""
        self._inputs.add_run(self.search.values(trial), folder)
        self._build = with_choice_of(self._build, folder)
        self._record = self._record.replace(base=self._record.base.replace(build=self._build))

    def _check_is_the_trial(self, trial: Trial, folder: RunFolder) -> None:
        """Refuses a run that was finished by hand with other keys than the trial's."""
        stored = folder.record() or RunRecord()
        experiment = self._inputs.add_experiment(self.search.values(trial), self._experiment_of(trial))
        try:
            expected = identify(experiment, stored.revisions)
        except InputError:  # an input that only the pods can read
            return
        try:
            check_same_run(folder.root, stored, expected)
        except Refused:
            raise Refused(
                f"The run in {folder.root} differs from trial {trial.number} in "
                f"{listed(changed_keys(stored, expected))}. Move it away, and the sweep runs the trial again."
            ) from None

    def _check_swept_inputs(self) -> None:
        """Refuses a variant or a choice whose files are not those that earlier trials had."""
        lists = {key: choices for key, choices in self.config.space.items() if isinstance(choices, list)}
        choices = [{key: value} for key, values in lists.items() for value in values if isinstance(value, str | dict)]
        for keys in [*(self.config.variants or {}).values(), *choices]:
            self._inputs.add_experiment(keys, self.load(keys | {"sweep": None}))

    def _check_same_rules(self) -> None:
        finished = [RunFolder(self._output(trial)) for trial in self.trials if trial.state == "succeeded"]
        check_same_rules(self._record.base, finished)

    def _is_unfinished(self) -> bool:
        return any(trial.state == "running" for trial in self.trials) or self.search.wants_more(self.trials)

    def _has_work(self) -> bool:
        """Returns whether a trial runs or is still to come, counting failed ones that somebody has resumed."""
        if not self._is_unfinished():
            self.trials = [self._as_stored(trial) if trial.state == "failed" else trial for trial in self.trials]
        return self._is_unfinished()

    def _save(self, done: bool = False) -> None:
        owner = None if done else Owner.this_process()
        self._record = self._record.replace(trials=list(self.trials), owner=owner, updated=time.time())
        self._record.write(self._file)

    def _start_trials(self, runner: Runner) -> None:
        while len(self._running) < self.config.parallel and not (self._running and self._cache_is_filling()):
            trial = next((t for t in self.trials if t.state == "running" and t.number not in self._running), None)
            if trial is None and not self.search.wants_more(self.trials):
                return
            if trial is None:
                self.trials.append(trial := self.search.next_trial(self.trials))
            self._save()
            try:
                experiment = self._experiment_of(trial)
            except InputError as error:  # values that are each right may clash
                self._end(trial.replace(state="failed", reason=str(error)))
                continue
            experiment = self._inputs.add_experiment(self.search.values(trial), experiment)
            status = RunFolder(experiment.output).status()
            if status and status.state == "failed":
                self._earlier_failures[trial.number] = status
            self._starts[trial.number] = self._starts.get(trial.number, 0) + 1
            runner.start(experiment)
            self._running[trial.number] = experiment

    def _experiment_of(self, trial: Trial) -> Experiment:
        own = {"name": f"{self.base.name}-{trial.number:03d}", "output": self._output(trial), "sweep": None}
        own |= self._wandb_overrides(trial)
        return self.load({"data.cache": self._cache} | self._shared_overrides | self.search.values(trial) | own)

    def _wandb_overrides(self, trial: Trial) -> dict[str, Any]:
        """Returns the keys that make the sweep one group there, and tag a trial with its variant."""
        if (wandb := self.base.logging.wandb) is None:
            return {}
        tags = [*(wandb.tags or ()), *filter(None, [self.search.variant(trial)])]
        name = wandb.name and f"{wandb.name}-{trial.number:03d}"
        keys = {"group": wandb.group or self.base.name, "tags": tags or None, "name": name}
        return {f"logging.wandb.{key}": value for key, value in keys.items()}

    def _cache_is_filling(self) -> bool:
        """Returns whether the first trial must still run alone, so that the others find what it cached."""
        return bool(self._shared_overrides) and not any(trial.scores for trial in self.trials)

    def _update_trial(self, runner: Runner, trial: Trial, experiment: Experiment, failure: str | None) -> None:
        """Ends, prunes or restarts a trial by its run folder. `failure` is the result of the `poll` just before."""
        folder = RunFolder(experiment.output)
        status = folder.status()
        if status == self._earlier_failures.get(trial.number):  # this start has stored none of its own yet
            status = None
        ended = status is not None and status.state in ("succeeded", "failed")
        if ended or self.config.prune or not trial.scores:
            scores = scores_in(folder, experiment.validation.metric)
            if scores and (ended or not trial.scores):
                self._add_run(trial, folder)
            trial = self.trials[trial.number] = trial.replace(scores=scores)
        if status and ended:
            runner.finish(experiment)
            succeeded = status.state == "succeeded" and trial.scores
            reason = status.reason or (None if succeeded else NEVER_FINITE)
            self._end(trial.replace(state="succeeded" if succeeded else "failed", reason=reason))
            self._check_same_rules()
        elif failure is not None and (writer := folder.attempts.newest()) and writer.is_live:
            pass  # somebody has resumed it by hand, or its pods are storing their last checkpoint
        elif failure is None:
            if self.search.should_prune(trial, self.trials):
                runner.stop(experiment)
                self._end(trial.replace(state="pruned"))
        elif failure or self._starts[trial.number] >= _MAX_STARTS:
            self._end(trial.replace(state="failed", reason=failure or "it was stopped or killed again and again"))
        else:
            del self._running[trial.number]  # and so is resumed

    def _end(self, trial: Trial) -> None:
        self.trials[trial.number] = trial
        self._running.pop(trial.number, None)
        score = self.search.best_score(trial)
        detail = (
            trial.reason if trial.state == "failed" or score is None else f"{self.base.validation.metric} {score:.6g}"
        )
        seed = self.search.seed_of(trial)
        place = listed(filter(None, [self.search.variant(trial), "" if seed is None else f"seed {seed}"]))
        log.info("Trial %d%s %s: %s", trial.number, f" ({place})" if place else "", trial.state, detail)


def _countable(choices: Range | list[Any]) -> Sequence[Any]:
    """Returns every value of a list or a range of whole numbers, and none of any other range."""
    if isinstance(choices, list):
        return choices
    return range(choices.min, choices.max + 1) if isinstance(choices.min, int) and isinstance(choices.max, int) else ()
