"""What a prediction's processes are to do, as the launcher tells them."""

import json
from pathlib import Path
from typing import Any, Self

from train_entry.commands.models import FoundModel
from train_entry.commands.prediction.joining import format_of
from train_entry.commands.prediction.parts import Parts, Plan
from train_entry.config.document import dotted, flattened
from train_entry.config.section import DataPath, ModelPath
from train_entry.data.files import data_files
from train_entry.errors import InputError
from train_entry.importing import source_digest
from train_entry.loading import load_experiment
from train_entry.runs.identity import content_digest, data_identity, model_identity
from train_entry.runs.inputs import canonical_url
from train_entry.runs.model_card import ModelCard
from train_entry.runs.pinning import data_commits, pinned_path, with_pinned_data
from train_entry.storage import Location
from train_entry.storage.cache import local_folder
from train_entry.storage.records import Value
from train_entry.tasks.registry import spec_class

_SPLITS = ("train", "val", "test")


class Work(Value):
    """A `FoundModel` without its experiment, and the output, as values that reach another process."""

    output: str
    endpoint: str | None
    """The address of the output's store. Pods have their own, in the experiment."""
    work: str
    """The digest in the plan."""
    card: ModelCard
    model: str
    is_pretrained: bool
    data: str | None
    split: str
    device: Any = None
    data_commits: dict[str, str] = {}
    """The commit of each data set on the hub that the plan was made from."""

    @classmethod
    def of(cls, found: FoundModel, output: Location, plan: Plan, device: Any) -> Self:
        commits = data_commits(found.experiment)
        if found.data:
            pinned_path(found.data, commits)
        return cls(
            output=output.url,
            endpoint=output.endpoint,
            work=plan.work,
            card=found.card.replace(experiment={}),
            model=str(found.source),
            is_pretrained=isinstance(found.source, ModelPath),
            data=found.data and found.data.escaped(),
            split=found.split,
            device=device,
            data_commits=commits,
        )

    def found(self, values: dict[str, Any]) -> FoundModel:
        """Returns the model and its data again. `values` are the experiment's."""
        experiment = with_pinned_data(load_experiment(values), self.data_commits)
        endpoint = experiment.storage.endpoint_url
        source = ModelPath(self.model, endpoint) if self.is_pretrained else _local_model(Location(self.model, endpoint))
        data = pinned_path(DataPath(self.data).resolved(None, endpoint), dict(self.data_commits)) if self.data else None
        return FoundModel(experiment, self.card, source, data, self.split)


def plan_prediction(found: FoundModel, output: Location, overwrite: bool) -> Plan:
    """Checks every row and the output, and returns the plan. It writes nothing."""
    format_of(output)
    path = path_to_predict(found)
    inputs = [named.path for named in found.experiment.inputs() if named.path == path or named.path == output]
    files = [*(data_files(path) if path else ()), *inputs]
    if canonical_url(output) in map(canonical_url, files):
        raise InputError(f"--output: {output} is an input, which it would replace. Choose another name.")
    source, values = found.source, found.experiment.to_dict()
    if isinstance(source, ModelPath):
        model: Any = model_identity(source, found.card.revisions, "--model")
    else:
        model = content_digest([Location(str(file)) for file in sorted(source.rglob("*")) if file.is_file()])
    sections = {name: values.get(name) for name in ("seed", "model", "data", "validation")}
    paths = {dotted(named.key) for named in found.experiment.inputs()} | {"data.cache"}
    keys = {key: value for key, value in flattened(sections) if key not in paths}
    identity = [model, path and data_identity(path, "--data"), not found.data and found.split, keys]
    identity.append(found.experiment.train.precision)
    if found.experiment.has_own_task:
        others = [
            each for each in found.experiment.inputs() if isinstance(each.path, DataPath) and each.key[1] not in _SPLITS
        ]
        identity += [
            source_digest(spec_class(found.experiment.task)),
            *(data_identity(each.path, dotted(each.key)) for each in others),
        ]
    plan = Plan.of(json.loads(json.dumps(identity)), len(found.examples(labelled=False)))
    Parts(output).check_can_begin(plan, overwrite)
    return plan


def path_to_predict(found: FoundModel) -> DataPath | None:
    """Returns the path that holds the rows. A task of the user's own may have none."""
    config = found.experiment.data
    return found.data or getattr(config, found.split) or config.train


def _local_model(folder: Location) -> Path:
    """Fetches a model's folder with the folders in it, such as a probe's language model."""
    local = local_folder(folder)
    for name in () if folder.is_local else folder.walk():
        if not (local / name).exists():
            Location(str(local / name)).copy_from(folder / name)
    return local
