"""What a prediction's processes are to do, as the launcher tells them."""

import json
from pathlib import Path
from typing import Any

from train_entry.commands.models import FoundModel
from train_entry.commands.prediction.inputs import input_identities, paths_to_predict
from train_entry.commands.prediction.joining import format_of
from train_entry.commands.prediction.parts import Parts, Plan
from train_entry.config.document import dotted, flattened
from train_entry.config.loop import Precision
from train_entry.config.section import DataPath, ModelPath
from train_entry.data.files import data_files
from train_entry.errors import InputError
from train_entry.importing import source_digest
from train_entry.loading import load_experiment
from train_entry.runs.starting.inputs import canonical_url
from train_entry.runs.starting.pinning import data_commits, pinned_path, with_pinned_data
from train_entry.runs.weights.model_card import ModelCard
from train_entry.storage import Location
from train_entry.storage.cache import local_folder
from train_entry.storage.records import Value
from train_entry.tasks.registry import spec_class


class Work(Value):
    """A prediction's model, data, output and plan, as values that reach another process."""

    output: str
    endpoint: str | None
    """The address of the output's store. Pods have their own, in the experiment."""
    overwrite: bool
    plan: Plan
    inputs: dict[str, Any]
    """The identities of the model and the data that the plan was made for."""
    card: ModelCard
    model: str
    is_pretrained: bool
    data: str | None
    split: str
    data_source: str | None = None
    device: Any = None
    precision: Precision | None = None
    data_commits: dict[str, str] = {}
    """The commit of each data set on the hub that the plan was made from."""

    @property
    def parts(self) -> Parts:
        return Parts(Location(self.output, self.endpoint))

    def found(self, values: dict[str, Any]) -> FoundModel:
        """Returns the model and its data again. `values` are the experiment's."""
        experiment = with_pinned_data(load_experiment(values), self.data_commits)
        endpoint = experiment.storage.endpoint_url
        source = ModelPath(self.model, endpoint) if self.is_pretrained else _local_model(Location(self.model, endpoint))
        data = pinned_path(DataPath(self.data).resolved(None, endpoint), dict(self.data_commits)) if self.data else None
        return FoundModel(experiment, self.card, source, data, self.split, self.precision, self.data_source)


def plan_prediction(found: FoundModel, output: Location, overwrite: bool, device: Any) -> Work:
    """Checks every row and the output, and returns the work for the prediction's processes. It writes nothing."""
    format_of(output)
    experiment = found.experiment
    files = [file for path in paths_to_predict(found) for file in data_files(path)]
    files += [named.path for named in experiment.inputs() if named.path == output]
    if canonical_url(output) in map(canonical_url, files):
        raise InputError(f"--output: {output} is an input, which it would replace. Choose another name.")
    values, inputs = experiment.to_dict(), input_identities(found)
    sections = {name: values.get(name) for name in ("seed", "model", "data", "validation")}
    paths = {dotted(named.key) for named in experiment.inputs()} | {"data.cache"}
    keys = {key: value for key, value in flattened(sections) if key not in paths}
    precision = found.card.build.precision_for(experiment.train.precision, has_bf16=False)
    identity = [inputs, not found.data and found.split, keys, precision]
    if found.data_source:
        identity.append(found.data_source)
    if experiment.has_own_task:
        identity.append(source_digest(spec_class(experiment.task)))
    plan = Plan.of(json.loads(json.dumps(identity)), len(found.examples(labelled=False)))
    Parts(output).check_can_begin(plan, overwrite)
    commits = data_commits(experiment)
    if found.data:
        pinned_path(found.data, commits)
    return Work(
        output=output.url,
        endpoint=output.endpoint,
        overwrite=overwrite,
        plan=plan,
        inputs=inputs,
        card=found.card.replace(experiment={}),
        model=str(found.source),
        is_pretrained=isinstance(found.source, ModelPath),
        data=found.data and found.data.escaped(),
        split=found.split,
        data_source=found.data_source,
        device=device,
        precision=found.precision,
        data_commits=commits,
    )


def _local_model(folder: Location) -> Path:
    """Fetches a model's folder with the folders in it, such as a probe's language model."""
    local = local_folder(folder)
    for name in () if folder.is_local else folder.walk():
        if not (local / name).exists():
            Location(str(local / name)).copy_from(folder / name)
    return local
