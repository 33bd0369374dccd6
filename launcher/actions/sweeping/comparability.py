"""Keeps a sweep's scores comparable: its trials have the same inputs, precision and rules of scoring."""

import contextlib
import functools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from train_entry.commands.inference import score_runs
from train_entry.config.document import Key, dotted, flattened
from train_entry.config.experiment import Experiment
from train_entry.config.section import DataPath, ModelPath, PathKey, with_paths
from train_entry.console import log
from train_entry.errors import InputError, Refused, listed
from train_entry.runs.build_settings import BuildSettings
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.old_records import has_outdated_scores
from train_entry.runs.starting.identity import NewRecord, has_content, identify, input_files
from train_entry.storage import Location
from train_entry.storage.data_sets.address import HubAddress

Overrides = Mapping[str, Any]
"""The keys that a trial changes, which are those of its variant and its point of the space."""


@dataclass(frozen=True)
class _Content:
    """An input's digest or commit, with the trial that has run on it or else the path that has it now."""

    identity: dict[str, str]
    trial: RunFolder | None = None
    path: Location | None = None


class SharedInputs:
    """The content that each input first had in a sweep, which every trial must have unless its keys name another."""

    def __init__(self, base: RunRecord) -> None:
        self._seen = {_input_id(key, {}): [_Content(identity)] for key, identity in _inputs_of(base).items()}

    def add_run(self, overrides: Overrides, run: RunFolder) -> None:
        """Raises `Refused` if a trial has trained on other content than the others."""
        for key, identity in _inputs_of(run.record() or RunRecord()).items():
            if first := self._conflict(key, overrides, _Content(identity, trial=run)):
                other = first.trial.root if first.trial else "its sweep"
                raise Refused(
                    f"The trial {run.root} had another {key} than {other}, so their scores cannot be compared. "
                    "Remove the folder of the trial that had the wrong one, and the sweep runs it again."
                )

    def add_experiment(self, overrides: Overrides, experiment: Experiment) -> Experiment:
        """Returns a trial's experiment, held to the sweep's commits on the hub. Refuses inputs that have changed."""
        try:
            record = identify(self._pinned(overrides, experiment), {})
        except InputError:  # the trial itself reports a missing input, unless its pods find it on a volume
            record = NewRecord()
        for key, identity in _inputs_of(record).items():
            if first := self._conflict(key, overrides, _Content(identity, path=record.paths[key])):
                since = f"the trial {first.trial.root} ran" if first.trial else "the sweep began"
                raise Refused(
                    f"The content of {key} has changed since {since}, so later scores could not be compared with "
                    "earlier ones. Put it back to go on, or choose another output."
                )
        return self._pinned(overrides, experiment)

    def _conflict(self, key: str, overrides: Overrides, seen: _Content) -> _Content | None:
        """Returns the first content of this input, if `seen` is another."""
        known = self._seen.setdefault(_input_id(key, overrides), [seen])
        if all(each.identity != seen.identity for each in known):
            # A stored digest may be of samples of a very large file. Only the file can show that the two are one.
            files = _files_of(seen, key)
            if not all(has_content(files, each.identity.get("content")) for each in (known[0], seen)):
                return known[0]
            known.append(seen)
        return None

    def _pinned(self, overrides: Overrides, experiment: Experiment) -> Experiment:
        """Returns the experiment with the sweep's commits on the hub, since a run resolves a branch at its start."""
        data_commits, model = {}, experiment.model
        for named in experiment.inputs():
            known = self._seen.get(_input_id(key := dotted(named.key), overrides))
            if known is None or not (commit := known[0].identity.get("commit")):
                continue
            if address := HubAddress.of(named.path):
                data_commits[address.repository] = commit
            elif key in ("model.pretrained", "model.language_model") and not experiment.has_own_task:
                model = model.model_copy(update={"revision": commit})

        def pin(key: Key, path: PathKey) -> PathKey:
            address = HubAddress.of(path)
            if address is None or address.repository not in data_commits:
                return path
            root = replace(address, revision=data_commits[address.repository]).repository
            folder, choice = address.path and f"/{address.path}", address.choice and f"#{address.choice}"
            return replace(path, url=root + folder + choice)

        return with_paths(experiment.model_copy(update={"model": model}), pin)


def with_choice_of(build: BuildSettings, trial: RunFolder) -> BuildSettings:
    """Returns a sweep's settings with the precision that a trial chose. Raises `Refused` if another chose otherwise.

    Only the trials that start before any has a score choose for themselves, and they may get different GPUs.
    """
    record = trial.record()
    if record is None or record.identity.get("train.precision") != "auto":
        return build
    if build.precision not in (None, record.build.precision):
        raise Refused(
            f"The trial {trial.root} computed in {record.build.precision} and the others in {build.precision}, so "
            "their scores cannot be compared. Remove its folder, and the sweep runs it again."
        )
    return build.replace(precision=record.build.precision)


def check_same_rules(base: RunRecord, finished: list[RunFolder]) -> None:
    """Raises `Refused` if only some trials have scores by earlier rules, and today's rules give another score."""
    if base.is_from_this_version:
        return
    progress = {run.root: manifest.state["progress"] for run in finished if (manifest := run.checkpoints.newest())}
    task = base.identity["task"]
    outdated = {root: each["best"] for root, each in progress.items() if has_outdated_scores(each, task)}
    if not outdated or len(outdated) == len(progress):
        return
    # The highest score tells the most, since a model that gets nothing right does so by any rules.
    root, best = max(outdated.items(), key=lambda item: item[1]["value"])
    if not _scores_the_same(root, best["metric"], best["value"]):
        raise Refused(
            "This release may write or score this sweep's examples differently from the one that trained "
            f"{listed(map(str, outdated))}, so the scores cannot be compared. Move those away, and the sweep runs them "
            "again."
        )


def warn_of_changed_scorer(name: str, trials: Iterable[RunFolder]) -> None:
    """Warns if the trials were not all scored by the same code of the scorer that ranks them."""
    manifests = filter(None, (trial.checkpoints.newest() for trial in trials))
    if len({manifest.state["progress"].get("scorer_digest") for manifest in manifests} - {None}) > 1:
        log.warning(
            "The code of the scorer %s changed between trials, so their scores may not compare. "
            "Remove the folders of those that had the old code, and the sweep runs them again.",
            name,
        )


@functools.cache
def _scores_the_same(root: Location, metric: str, stored: float) -> bool:
    """Scores a run's best model again, and returns whether it gets its stored score."""
    split = "train" if metric.startswith("train_") else "val"
    try:
        [result] = score_runs([RunFolder(root)], split, [], {})
    except InputError as error:
        log.warning("An earlier trial cannot be scored again. %s", error)
        return False
    return math.isclose(result["scores"].get(metric.removeprefix("train_"), math.nan), stored, rel_tol=1e-4)


def _inputs_of(record: RunRecord) -> dict[str, dict[str, str]]:
    """Returns each input's digest or commit, by key. These are the only maps in a run's identity."""
    return {key: value for key, value in record.identity.items() if isinstance(value, dict)}


def _files_of(content: _Content, key: str) -> list[Location]:
    """Returns the files at the content's path, or at that of its trial's experiment, as far as they are still there."""
    with contextlib.suppress(InputError):
        if content.path and "content" in content.identity:
            return input_files(content.path, key)
        if (trial := content.trial) and (text := dict(flattened(trial.experiment_values())).get(key)):
            kind = DataPath if key.startswith("data.") else ModelPath
            return input_files(kind(text).resolved(None, trial.root.endpoint), key)
    return []


def _input_id(key: str, overrides: Overrides) -> str:
    """Returns a text that is the same for two trials if the input `key` names the same files in both."""

    def decides(name: str) -> bool:
        is_inherited = name.startswith("distill") and key.startswith("data.")  # from the teacher's experiment
        is_revision = name == "model.revision" and key.startswith("model.")
        return f"{key}.".startswith(f"{name}.") or is_inherited or is_revision

    return json.dumps([key, {name: value for name, value in overrides.items() if decides(name)}], sort_keys=True)
