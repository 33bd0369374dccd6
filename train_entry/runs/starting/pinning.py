"""Holds the data sets on the hub to one commit for the whole of a run."""

from collections.abc import Mapping
from dataclasses import replace

from train_entry.config.document import Key
from train_entry.config.experiment import Experiment
from train_entry.config.section import DataPath, PathKey, with_paths
from train_entry.runs.folder import RunFolder
from train_entry.storage.data_sets import HubAddress, is_hub_data
from train_entry.storage.hub import data_set_commit


def with_pinned_data(experiment: Experiment, revisions: Mapping[str, str] | None = None) -> Experiment:
    """Returns the experiment with each hub data set held to a commit. Its `to_dict` stays the same.

    The commits come from `revisions`, by default those of the run in the output, if that has results. A data set that
    they lack gets its present commit. An experiment with no hub data is returned as it is, and nothing is read.
    """
    if not any(is_hub_data(named.path) for named in experiment.inputs()):
        return experiment
    if revisions is None:
        folder = RunFolder(experiment.output)
        record = folder.record() if folder.has_results() else None
        revisions = record.revisions if record else {}
    commits = dict(revisions)

    def pin(key: Key, path: PathKey) -> PathKey:
        return pinned_path(path, commits) if isinstance(path, DataPath) else path

    return with_paths(experiment, pin)


def pinned_path(path: DataPath, commits: dict[str, str]) -> DataPath:
    """Returns a path on the hub with its repository's commit in `commits`, to which a missing one is added."""
    address = HubAddress.of(path)
    if address is None:
        return path
    if address.repository not in commits:
        commits[address.repository] = path.commit or data_set_commit(address.name, address.revision)
    return replace(path, commit=commits[address.repository])


def data_commits(experiment: Experiment) -> dict[str, str]:
    """Returns the commits that the experiment's data sets are held to, by repository."""
    paths = [named.path for named in experiment.inputs() if isinstance(named.path, DataPath)]
    return {address.repository: path.commit for path in paths if path.commit and (address := HubAddress.of(path))}
