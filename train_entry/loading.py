"""From a file or a dict, with overrides, to an `Experiment`."""

import copy
import inspect
import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from train_entry.config.cluster import Cluster
from train_entry.config.distill import Distill
from train_entry.config.document import MAX_BYTES, Document, Key, dotted, flattened, merged, parse_document
from train_entry.config.experiment import Experiment, Unchecked, UncheckedData
from train_entry.config.loop import Storage
from train_entry.config.optimization import OPTIMIZERS, SCHEDULES, OwnOptimizer, OwnSchedule
from train_entry.config.plugins import check_own_classes
from train_entry.config.problems import checked
from train_entry.config.section import IMPORT_PATH, DataPath, KeyProblem, ModelPath, PathKey, Section, with_paths
from train_entry.errors import InputError, quoted, suggestion
from train_entry.runs.inheritance import inherited_keys
from train_entry.storage import Location
from train_entry.storage.code_archive import inherited_folders, make_importable
from train_entry.tasks.base import TaskSpec
from train_entry.tasks.registry import BUILT_IN, spec_class

S = TypeVar("S", bound=Section)
ExperimentSource = str | os.PathLike[str] | Location | Mapping[str, Any]

_NAME_CLASSES = ("task", "optimizer.type", "schedule.type", "model.criterion", "model.class", "model.tokenizer_class")
_SET_MICRO_BATCHES = (
    "this task's loss depends on which examples share a micro-batch, and the default follows the process count. "
    "Set it, to at least the most processes that you will use."
)
# Keys of which a section takes one. Setting one displaces the others from whatever lies beneath.
_RIVALS = [
    ("train", ("epochs", "max_steps")),
    ("train", ("batch_size", "max_tokens")),
    ("train", ("clip_norm", "clip_value")),
    ("schedule", ("warmup_steps", "warmup_fraction")),
    ("data", ("val", "split_column", "val_fraction")),
]


def load_experiment(source: ExperimentSource, overrides: Mapping[str, Any] | None = None) -> Experiment:
    """Reads and checks an experiment: a YAML file's path or URL, or its content as a dict.

    `overrides` maps dotted keys to values; None removes a key. Paths in a file are relative to the file, and all
    others to the working directory. Raises `InputError` for any mistake.
    """
    return build_experiment(*read_document(source, overrides))


def read_document(
    source: ExperimentSource, overrides: Mapping[str, Any] | None = None
) -> tuple[Document, Location | None]:
    """The values with their overrides, and the folder that their paths are relative to."""
    base = None
    if isinstance(source, Mapping):
        document = Document("experiment", _plain(source))
    else:
        file = source if isinstance(source, Location) else Location.parse(source)
        document, base = parse_document(_read(file, source), str(source)), file.parent
    return with_overrides(document, overrides or {}), base


def with_overrides(document: Document, overrides: Mapping[str, Any]) -> Document:
    document = copy.deepcopy(document)
    for name, value in overrides.items():
        document.override(name, _plain(value))
    for section, rivals in _RIVALS:
        values = document.values.get(section)
        if isinstance(values, dict) and any((section, key) in document.overridden and key in values for key in rivals):
            for key in rivals:
                if (section, key) not in document.overridden:
                    values.pop(key, None)
    document.values = {key: value for key, value in document.values.items() if value is not None}
    return document


def build_experiment(
    document: Document, base: Location | None, task: TaskSpec | None = None, imports: bool = True
) -> Experiment:
    """`task` is a ready one, in place of what the document names. Unless `imports`, no user's code is run."""
    for key in document.values:
        if key not in Experiment.model_fields:
            raise document.error((key,), f"unknown key. {suggestion(str(key), Experiment.model_fields)}")
    if task:
        document.values["task"] = f"{type(task).__module__}:{type(task).__qualname__}"
    if "task" not in document.values:
        raise document.error(("task",), f"this key is required. {suggestion('', BUILT_IN)}")

    def absolute(key: Key, path: PathKey) -> PathKey:
        in_file = key in document.lines and not document.is_overridden(key)
        # A trial's values come as overrides, from the file's `sweep` section, which they remove.
        swept = ("sweep",) in document.overridden and ("sweep", "space", dotted(key)) in document.lines
        return path.resolved(base if in_file or swept else None, endpoint)

    values = document.values
    endpoint = checked(Storage, values.get("storage", {}), document, ("storage",)).endpoint_url
    if imports and any(re.search("[:.]", str(value)) for key, value in flattened(values) if key in _NAME_CLASSES):
        code = checked(Cluster, values.get("cluster", {}), document, ("cluster",)).code
        _find_own_code(code and absolute(("cluster", "code"), code), base)
    name = str(values["task"])
    try:
        spec = type(task) if task else spec_class(name) if imports or ":" not in name else _UncheckedSpec
    except InputError as error:
        raise document.error(("task",), str(error)) from None

    if "distill" in values:
        distill = checked(Distill, values["distill"], document, ("distill",))
        teacher = cast(ModelPath, absolute(("distill", "teacher"), distill.teacher))
        values = lay_over(inherited_keys(teacher, values) if distill.inherit else {}, values)
        values["distill"] = distill.model_copy(update={"inherit": False})
    values = lay_over(spec.defaults, values)
    values["model"] = checked(spec.Model, values.get("model", {}), document, ("model",))
    values["data"] = checked(spec.Data, values.get("data", {}), document, ("data",))
    values["optimizer"] = _typed(OPTIMIZERS, "optimizer", "adamw", values, document)
    values["schedule"] = _typed(SCHEDULES, "schedule", "constant", values, document)
    values.setdefault("output", f"runs/{values.get('name')}")
    experiment = with_paths(checked(Experiment, values, document), absolute)
    try:
        (task or _instance(spec)).bound_to(experiment).check()
        if spec.needs_micro_batches and experiment.train.micro_batches is None:
            raise KeyProblem("train.micro_batches", _SET_MICRO_BATCHES)
        if imports:
            check_own_classes(experiment)
    except KeyProblem as problem:
        raise document.error(tuple(problem.key.split(".")), str(problem)) from None
    return experiment


def _instance(spec: type[TaskSpec]) -> TaskSpec:
    try:
        inspect.signature(spec).bind()
    except TypeError:  # a task that was given to a Trainer with its objects, of which only the keys are checked here
        return spec.__new__(spec)
    return spec()


class _UncheckedSpec(TaskSpec):
    Model = Unchecked
    Data = UncheckedData

    def check(self) -> None:
        pass


def _find_own_code(code: Location | None, base: Location | None) -> None:
    """In `cluster.code`; else beside the experiment file or in the working directory, unless it is installed."""
    if code:
        make_importable(code, first=True)
    for folder in [base, *inherited_folders(), Location.parse(".")]:
        if folder and folder.is_local and folder.path.is_dir():
            make_importable(folder, first=False)


def lay_over(defaults: Mapping[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """`values` with the `defaults` that do not clash with them."""
    under = _plain(defaults)
    for section, rivals in _RIVALS:
        own = values.get(section)
        if section in under and isinstance(own, dict) and any(own.get(key) is not None for key in rivals):
            under[section] = {key: value for key, value in under[section].items() if key not in rivals}
    return merged(under, values)


def _read(file: Location, written: object) -> bytes:
    try:
        if file.is_local:  # without fsspec, which takes longer to import than `render` takes to run
            with file.path.open("rb") as stream:
                return stream.read(MAX_BYTES + 1)
        return file.read(0, min(file.size(), MAX_BYTES + 1))
    except FileNotFoundError:
        raise InputError(f"{written}: no such experiment file.") from None
    except OSError as error:
        raise InputError(f"{written}: cannot read the experiment file: {error.strerror}.") from None


def _typed(types: Mapping[str, type[S]], key: str, default: str, values: dict[str, Any], document: Document) -> S:
    section = values.get(key, {})
    name = section.get("type", default) if isinstance(section, dict) else default
    if isinstance(name, str) and IMPORT_PATH.fullmatch(name):
        return cast(S, checked(OwnOptimizer if key == "optimizer" else OwnSchedule, section, document, (key,)))
    if not isinstance(name, str) or name not in types:
        raise document.error((key, "type"), f"unknown {key} {quoted(name)}. {suggestion(str(name), types)}")
    return checked(types[name], section, document, (key,))


def _plain(value: Any) -> Any:
    """A copy of a caller's value, in the types that YAML has."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike | Location):
        return value.escaped() if isinstance(value, DataPath) else str(value)
    return value.item() if type(value).__module__ == "numpy" and not value.shape else value
