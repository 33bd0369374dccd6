"""Holds an experiment to what its run's first start fixed: the commits of hub data, its reading, its precision."""

from collections.abc import Mapping
from dataclasses import replace

from train_entry.config.document import Key
from train_entry.config.experiment import Experiment
from train_entry.config.loop import FileData
from train_entry.config.section import DataPath, PathKey, with_paths
from train_entry.runs.build_settings import BuildSettings
from train_entry.storage.data_sets.address import HubAddress, is_hub_data
from train_entry.storage.hub import HubRepo


def with_stored_settings(experiment: Experiment, revisions: Mapping[str, str], build: BuildSettings) -> Experiment:
    """Returns the experiment that reads the same examples as the run or model with these `revisions` and `build`."""
    return with_pinned_data(with_lora_lr_of(with_lenient_reading(experiment, build), build), revisions)


def with_lora_lr_of(experiment: Experiment, build: BuildSettings) -> Experiment:
    """Returns the experiment with the default learning rate that its run began with, if it leaves LoRA's open."""
    return experiment.with_lora_lr(build.lora_lr) if experiment.has_default_lora_lr else experiment


def with_lenient_reading(experiment: Experiment, build: BuildSettings) -> Experiment:
    """Returns the experiment with `data.lenient` set, if `build` says that its run always reads so."""
    if not (build.always_lenient and isinstance(experiment.data, FileData)):
        return experiment
    return experiment.model_copy(update={"data": experiment.data.model_copy(update={"lenient": True})})


def with_precision_of(experiment: Experiment, build: BuildSettings) -> Experiment:
    """Returns the experiment for a new run that computes as the one with `build` did, unless its own keys differ."""
    if build.precision is None:
        return experiment
    precision, model = build.precision_for(experiment.train.precision, has_bf16=False), experiment.model
    train = experiment.train.model_copy(update={"precision": precision})
    if precision == "bf16" and not build.base_follows_precision and getattr(model, "dtype", "") is None:
        model = model.model_copy(update={"dtype": "fp32"})
    return experiment.model_copy(update={"train": train, "model": model})


def with_pinned_data(experiment: Experiment, revisions: Mapping[str, str]) -> Experiment:
    """Returns the experiment with each hub data set held to a commit. Its `to_dict` stays the same.

    A data set that `revisions` lacks gets its present commit.
    """
    if not any(is_hub_data(named.path) for named in experiment.inputs()):
        return experiment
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
        commits[address.repository] = path.commit or HubRepo(address.name).commit(address.revision)
    return replace(path, commit=commits[address.repository])


def data_commits(experiment: Experiment) -> dict[str, str]:
    """Returns the commits that the experiment's data sets are held to, by repository."""
    paths = [named.path for named in experiment.inputs() if isinstance(named.path, DataPath)]
    return {address.repository: path.commit for path in paths if path.commit and (address := HubAddress.of(path))}
