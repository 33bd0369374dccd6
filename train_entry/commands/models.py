"""Finds the model that `evaluate`, `predict` or `download` means, and fetches its files. It imports no torch."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from train_entry.config.cluster import without_secret_variables
from train_entry.config.experiment import Experiment
from train_entry.config.loop import DataSection, Precision
from train_entry.config.mixture import NO_SOURCE
from train_entry.config.reading import read_document
from train_entry.config.section import DataPath, ModelPath, paths_in
from train_entry.data.streams import Examples
from train_entry.errors import InputError, PodtrainError, quoted, suggestion
from train_entry.loading import build_experiment, load_experiment
from train_entry.models.config import TransformerModel
from train_entry.runs.folder import RunFolder
from train_entry.runs.starting.identity import data_identity, is_same_value, model_identity
from train_entry.runs.starting.pinning import pinned_path, with_pinned_data, with_stored_settings
from train_entry.runs.weights.model_card import CARD, ModelCard
from train_entry.runs.weights.withheld_paths import is_withheld, with_known_paths
from train_entry.scorers.finding import with_stored_scorers, without_scorers
from train_entry.storage import Location
from train_entry.storage.cache import local_folder
from train_entry.storage.hub import hub_commit
from train_entry.storage.records import Value
from train_entry.storage.scratch import scratch_folder
from train_entry.supervision.exit_status import how_it_ended
from train_entry.tasks.registry import spec_class, spec_of
from train_entry.tasks.splits import examples_of

Step = int | Literal["last"]

_KEYS_FOR_ANY_MODEL = ("generation", "chat_template", "chat_template_params", "threshold")


class ModelRequest(Value):
    """The arguments that choose a model and its data."""

    run: str
    """A run folder, or a model folder that was downloaded from one. With `model`, it is an experiment file."""
    model: str | None = None
    step: Step | None = None
    endpoint: str | None = None
    overrides: dict[str, Any] = {}
    data: str | None = None
    split: str = "val"
    data_source: str | None = None
    """The one of `data.sources` whose split is meant, or whose keys read `data`."""


@dataclass(frozen=True)
class FoundModel:
    """A trained model, with the experiment that describes its data."""

    experiment: Experiment
    card: ModelCard
    source: Path | ModelPath
    """A local folder that a run has saved, or the model of `--model`."""
    data: DataPath | None
    """The file of `--data`."""
    split: str
    precision: Precision | None = None
    """The precision that `--set` asks for, which holds on any device."""
    data_source: str | None = None
    """The source of `--source`."""

    def examples(self, labelled: bool) -> Examples:
        values = [getattr(keys, self.split) or keys.train for keys in self.sections_read().values()]
        if not self.data and any(is_withheld(named.path) for named in paths_in(values)):
            raise InputError(
                "This model is an export, which does not say where its data lies. Name a file with --data."
            )
        spec = spec_of(self.experiment)
        reader = spec.of_source(self.data_source) if self.data_source else spec
        names = getattr(reader.data_keys, "label_names", None)
        if labelled and isinstance(names, Location) and is_withheld(names):
            key = f"data.sources.{self.data_source}" if self.data_source else "data"
            raise InputError(
                f"This model is an export, which does not say where {names.name} lies. "
                f"Name it with --set {key}.label_names=FILE."
            )
        return examples_of(reader, self.data, self.split, labelled)

    def sections_read(self) -> dict[str, DataSection]:
        """Returns the keys that name the split's files: those of each source that has the split, or of `data`."""
        data = self.experiment.data
        if not data.named_sources:
            return {NO_SOURCE: data}
        names = [self.data_source] if self.data_source else data.sources_with(self.split)
        return {name: data.of_source(name) for name in names}


def find_model(request: ModelRequest, scratch: Path, labelled: bool) -> FoundModel:
    """Returns the model. That of a run is copied to the folder `scratch`, since the run may replace it."""
    experiment, card, source = _pretrained(request) if request.model else _trained(request, scratch, labelled)
    data = DataPath(request.data).resolved(None, experiment.storage.endpoint_url) if request.data else None
    data, precision = data and pinned_path(data, dict(card.revisions)), experiment.train.precision
    asked = precision if "train.precision" in request.overrides and precision != "auto" else None
    found = FoundModel(experiment, card, source, data, request.split, asked, request.data_source)
    if request.data_source is not None:
        _check_has_source(experiment.data, request)
    if labelled and not (request.data or request.model):
        for name, keys in found.sections_read().items():
            if keys.val_fraction:
                key = "data.train" if name == NO_SOURCE else f"data.sources.{name}.train"
                _check_split_is_the_same(RunFolder(Location(request.run, request.endpoint)), keys.train, key)
    return found


def export_model(run: RunFolder, folder: Path, overrides: dict[str, Any], step: Step) -> None:
    """Has another process write a checkpoint's model to an empty folder."""
    kept_step = run.kept_step(step, "--step")
    model = ModelRequest(run=run.root.url, endpoint=run.root.endpoint, overrides=overrides, step=kept_step)
    request = model.model_dump() | {"folder": str(folder)}
    command = [sys.executable, "-P", "-m", "train_entry.commands.exporting", json.dumps(request)]
    # The process is killed if this one is stopped, so its temporary files lie in a folder that this one removes.
    with scratch_folder() as temporary:
        environment = os.environ | {"TMPDIR": str(temporary)}
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
    if done.returncode < 0:
        advice = " It needs about 4 bytes for each of the model's weights." * (done.returncode == -signal.SIGKILL)
        raise PodtrainError(f"The export {how_it_ended(done.returncode)}.{advice}")
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
        raise (InputError if done.returncode == InputError.exit_code else PodtrainError)(last_line)


def stored_experiment(values: dict[str, Any], root: Location, overrides: dict[str, Any]) -> Experiment:
    """Loads the experiment that was stored in the folder `root`, which is a run or a model, without its scorers."""
    # A job stored its pods' address of the store, which need not be ours.
    endpoint = {"storage.endpoint_url": root.endpoint} if root.endpoint or "cluster" in values else {}
    # The folder may have moved, and an adapter's base is looked for in it.
    return load_experiment(
        without_scorers(without_secret_variables(values)), endpoint | overrides | {"output": root.url}
    )


def _pretrained(request: ModelRequest) -> tuple[Experiment, ModelCard, ModelPath]:
    """Returns the experiment, card and path for `--model`, a model that podtrain need not have trained.

    The experiment only describes the data, and how to generate. The card is made up, to carry the commit of a hub
    model.
    """
    if request.step is not None:
        raise InputError("--step chooses a checkpoint of a run, and --model another model. Give only one of them.")
    document, base = read_document(request.run, request.overrides)
    if not issubclass(spec_class(str(document.values.get("task"))).Model, TransformerModel):
        raise InputError("--model is for tasks that fine-tune a transformer. Name a run as RUN instead.")
    keys = document.values.get("model")
    kept = {key: keys[key] for key in _KEYS_FOR_ANY_MODEL if isinstance(keys, dict) and key in keys}
    for key, value in {"model": {"pretrained": request.model} | kept, "distill": None}.items():
        document.override(key, value)
    experiment = build_experiment(document, base)
    if not request.data:
        experiment = with_pinned_data(experiment, {})
    path = spec_of(experiment).model_keys.pretrained
    revision = request.overrides.get("model.revision")
    revisions = {path.url: hub_commit(path.url, revision, "--model")} if path.on_hub else {}
    model_identity(path, revisions, "--model")  # refuses a folder with no model in it
    return experiment, ModelCard(experiment={}, revisions=revisions), path


def _trained(request: ModelRequest, scratch: Path, labelled: bool) -> tuple[Experiment, ModelCard, Path]:
    """Returns the experiment, card and local folder of a run's model, or of a downloaded one."""
    root = Location(request.run, request.endpoint)
    run = RunFolder(root)
    if request.step is not None:
        if not run.exists():
            raise InputError(f"--step: {root} is a model, and has no checkpoints. Name its run.")
        scratch.mkdir(parents=True)
        export_model(run, scratch, request.overrides, request.step)
    elif run.exists():
        run.models.fetch(Location(str(scratch)))
    folder = scratch if run.exists() else local_folder(root)
    card = ModelCard.required(Location(str(folder / CARD)))
    # The run's own file has the paths of its latest start, and the card those of the start that found the best.
    values = run.experiment_values() if run.exists() else with_known_paths(card.experiment)
    experiment = with_stored_settings(stored_experiment(values, root, request.overrides), card.revisions, card.build)
    if labelled:
        experiment = with_stored_scorers(experiment, values, request.overrides, run.exists())
    return experiment, card, folder


def _check_has_source(data: DataSection, request: ModelRequest) -> None:
    name = str(request.data_source)
    if name not in data.named_sources:
        raise InputError(f"--source: data.sources has no {quoted(name)}. {suggestion(name, data.named_sources)}")
    if not request.data and name not in data.sources_with(request.split):
        raise InputError(f"--source: {name} has no {request.split} data. Name a file with --data, or another --split.")


def _check_split_is_the_same(run: RunFolder, train: object, key: str) -> None:
    """Raises `InputError` if the training file that `key` names has changed since training.

    Drawn again from other rows, the held-out fraction would hold some that were trained on.
    """
    record = run.record()
    if record is None or not isinstance(train, DataPath):
        return
    if not is_same_value(record.identity.get(key), data_identity(train, key), train, key):
        raise InputError(f"{train} has changed since training, so its held-out share is lost. Name a file with --data.")
