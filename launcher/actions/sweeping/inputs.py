"""Holds a sweep's trials to the same data and models, except where their own keys name others."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from train_entry.config.document import Key, dotted
from train_entry.config.experiment import Experiment
from train_entry.config.section import PathKey, with_paths
from train_entry.errors import InputError, Refused
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.identity import changed_keys, identify
from train_entry.storage import Location
from train_entry.storage.data_sets.address import HubAddress

Overrides = Mapping[str, Any]
"""The keys that a trial changes, which are those of its variant and its point of the space."""


@dataclass(frozen=True)
class _Seen:
    """An input's digest or commit, and the trial that was first seen with it, if that has run."""

    identity: dict[str, str]
    trial: Location | None


class SharedInputs:
    """The content that each input had when the sweep first met it. The trials' own records are its only source."""

    def __init__(self, base: RunRecord) -> None:
        self._seen = {_origin(key, {}): _Seen(identity, None) for key, identity in _inputs_of(base).items()}

    def add_run(self, overrides: Overrides, run: RunFolder) -> None:
        """Raises `Refused` if a trial has trained on other content than the others."""
        for key, identity in _inputs_of(run.record() or RunRecord()).items():
            if first := self._conflict(key, overrides, _Seen(identity, run.root)):
                raise Refused(
                    f"The trial {run.root} had another {key} than {first.trial or 'its sweep'}, so their scores cannot "
                    "be compared. Remove the folder of the trial that had the wrong one, and the sweep runs it again."
                )

    def add_experiment(self, overrides: Overrides, experiment: Experiment) -> Experiment:
        """Returns a trial's experiment, held to the sweep's commits on the hub. Refuses inputs that have changed."""
        try:
            record = identify(self._pinned(overrides, experiment), {})
        except InputError:  # the trial itself reports a missing input, unless its pods find it on a volume
            record = RunRecord()
        for key, identity in _inputs_of(record).items():
            if first := self._conflict(key, overrides, _Seen(identity, None)):
                since = f"the trial {first.trial} ran" if first.trial else "the sweep began"
                raise Refused(
                    f"The content of {key} has changed since {since}, so later scores could not be compared with "
                    "earlier ones. Put it back to go on, or choose another output."
                )
        return self._pinned(overrides, experiment)

    def _conflict(self, key: str, overrides: Overrides, seen: _Seen) -> _Seen | None:
        first = self._seen.setdefault(_origin(key, overrides), seen)
        old, new = (RunRecord(identity={key: each.identity}) for each in (first, seen))
        return first if changed_keys(old, new) else None

    def _pinned(self, overrides: Overrides, experiment: Experiment) -> Experiment:
        """Names the commits in the experiment itself, since its run resolves a branch only when it starts."""
        data_commits, model = {}, experiment.model
        for named in experiment.inputs():
            seen = self._seen.get(_origin(key := dotted(named.key), overrides))
            if seen is None or not (commit := seen.identity.get("commit")):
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


def _inputs_of(record: RunRecord) -> dict[str, dict[str, str]]:
    """In an identity, only an input's value is a map."""
    return {key: value for key, value in record.identity.items() if isinstance(value, dict)}


def _origin(key: str, overrides: Overrides) -> str:
    """Returns a text that is the same for two trials if the input `key` names the same files in both."""

    def decides(name: str) -> bool:
        is_inherited = name.startswith("distill") and key.startswith("data.")  # from the teacher's experiment
        is_revision = name == "model.revision" and key.startswith("model.")
        return f"{key}.".startswith(f"{name}.") or is_inherited or is_revision

    return json.dumps([key, {name: value for name, value in overrides.items() if decides(name)}], sort_keys=True)
