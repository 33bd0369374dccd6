"""The rows of a comparison. Each is one setting, with a run for each of its seeds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from launcher.actions.comparing.runs import compare_runs, table_cell
from launcher.actions.sweeping import SWEEP_FILE
from launcher.actions.sweeping.comparability import SharedInputs, check_same_rules
from launcher.actions.sweeping.record import SweepRecord, trial_output, with_state_of
from launcher.actions.sweeping.search import Search
from train_entry.console import log
from train_entry.errors import InputError, listed, quoted, suggestion
from train_entry.runs.folder import RunFolder
from train_entry.storage import Location


@dataclass(frozen=True)
class Setting:
    """A variant at one point of the space, or a single run."""

    name: str | None
    """The variant's name, or the run's."""
    keys: dict[str, Any]
    """The swept keys that apply to it, or those in which the runs differ."""
    runs: list[RunFolder]
    """The runs that have a score to give."""
    planned: int
    overrides: dict[str, Any] | None = None
    """For a sweep, all the keys that the setting's trials change."""

    @property
    def label(self) -> str:
        keys = [f"{key}={table_cell(value, digits=4)}" for key, value in self.keys.items()]
        return ", ".join([self.name, *keys] if self.name else keys)


def settings_of_sweep(output: Location) -> list[Setting]:
    """Returns the settings in the order of the experiment file. Only trials that have succeeded count."""
    record = SweepRecord.required(output / SWEEP_FILE)
    search, settings = Search(record.config, "min", 0), []
    inputs = SharedInputs(record.base)
    for group in search.groups(record.trials):
        trials = ((trial, RunFolder(trial_output(output, trial))) for trial in group)
        runs = [run for trial, run in trials if with_state_of(trial, run.status()).state == "succeeded"]
        overrides, planned = search.values(group[0]), len(record.config.seeds or group)
        for run in runs:
            inputs.add_run(overrides, run)
        settings.append(Setting(search.variant(group[0]), search.setting(group[0]), runs, planned, overrides))
    if not any(setting.runs for setting in settings):
        raise InputError(f"No trial of the sweep in {output} has succeeded yet.")
    check_same_rules(record.base, [run for setting in settings for run in setting.runs])
    if short := [setting.label for setting in settings if len(setting.runs) < setting.planned]:
        log.warning("Trials that failed, were pruned or removed, or still run are left out, for: %s.", listed(short, 4))
    return settings


def settings_of_runs(runs: Mapping[str, RunFolder]) -> list[Setting]:
    rows = compare_runs(runs)
    if unfinished := [row["run"] for row in rows if row["state"] != "succeeded"]:
        log.warning("These runs have not finished, so their best model may still change: %s.", listed(unfinished))
    return [Setting(row["run"], row["keys"], [runs[row["run"]]] if row["best"] else [], 1) for row in rows]


def baselines_of(settings: list[Setting], name: str) -> list[Setting | None]:
    """Returns, for each setting, the one of that name that it is compared with: at its own point of the space."""
    named = [setting for setting in settings if name in (setting.name, setting.label)]
    if not named:
        names = dict.fromkeys(setting.name or setting.label for setting in settings)
        raise InputError(f"--baseline: there is no row {quoted(name)}. {suggestion(name, names)}")

    def baseline_of(setting: Setting) -> Setting | None:
        fitting = [each for each in named if all(setting.keys.get(key) == value for key, value in each.keys.items())]
        found = named[0] if len(named) == 1 else next(iter(fitting), None)
        return None if found is setting else found

    return list(map(baseline_of, settings))
