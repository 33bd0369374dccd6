"""Builds a checked `Experiment` from a document. This needs the task's own sections, and sometimes a teacher's run."""

import inspect
import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from train_entry.config.cluster import Cluster
from train_entry.config.document import Document, Key, dotted, flattened, value_at
from train_entry.config.experiment import Experiment, Unchecked, UncheckedData
from train_entry.config.loop import Distill, Storage
from train_entry.config.mixture import SPLITS, checked_data, split_of_key
from train_entry.config.optimization import OPTIMIZERS, SCHEDULES, OwnOptimizer, OwnSchedule
from train_entry.config.other_tools.advice import advice_for, refuse_file_of_other_tool
from train_entry.config.plugins import check_own_classes
from train_entry.config.problems import checked
from train_entry.config.reading import ExperimentSource, read_document, with_defaults
from train_entry.config.section import IMPORT_PATH, DataPath, KeyProblem, ModelPath, PathKey, Section, with_paths
from train_entry.data.tables.frames import is_frame, write_frame
from train_entry.errors import InputError, quoted, suggestion
from train_entry.models.config import Controls
from train_entry.runs.build_settings import BuildSettings
from train_entry.runs.weights.model_card import inherited_keys
from train_entry.scorers.finding import check_scorers_import
from train_entry.storage import Location
from train_entry.storage.cache import cache_root
from train_entry.storage.code_archive import make_own_code_importable
from train_entry.storage.data_sets.address import HubAddress
from train_entry.tasks.registry import BUILT_IN, spec_class
from train_entry.tasks.specs import TaskSpec, TransformerSpec, check_sources

S = TypeVar("S", bound=Section)

# The keys whose value may be the import path of a user's class.
_CLASS_KEYS = ("task", "optimizer.type", "schedule.type", "model.criterion", "model.class", "model.tokenizer_class")
_SET_MICRO_BATCHES = (
    "this task's loss depends on which examples share a micro-batch, and the default follows the process count. "
    "Set it, to at least the most processes that you will use."
)


def load_experiment(source: ExperimentSource, overrides: Mapping[str, Any] | None = None) -> Experiment:
    """Reads and checks an experiment: a YAML file's path or URL, or its content as a dict.

    `overrides` maps dotted keys to values; None removes a key. Paths in a file are relative to the file, and all
    others to the working directory. `data.train`, `data.val` and `data.test`, and those of a source, may also be a
    pandas DataFrame, a `datasets.Dataset` or a pyarrow Table. Raises `InputError` for any mistake.
    """
    return build_experiment(*read_document(source, overrides))


def build_experiment(
    document: Document, base: Location | None, task: TaskSpec | None = None, imports: bool = True
) -> Experiment:
    """Checks a document, fills in its defaults and makes its paths absolute.

    `base` is the folder of the experiment file. `task` is an instance to use in place of the task that the document
    names. With `imports` false no code of the user's is run, so the sections of a user's task stay unchecked.
    """
    refuse_file_of_other_tool(document)
    for key, value in document.values.items():
        if key not in Experiment.model_fields:
            advice = advice_for((key,), value) or suggestion(str(key), Experiment.model_fields)
            raise document.error((key,), f"unknown key. {advice}")
    if task:
        document.values["task"] = f"{type(task).__module__}:{type(task).__qualname__}"
    if "task" not in document.values:
        raise document.error(("task",), f"this key is required. {suggestion('', BUILT_IN)}")

    _store_frames(document)
    values = document.values
    endpoint = checked(Storage, values.get("storage", {}), document, ("storage",)).endpoint_url

    def absolute(key: Key, path: PathKey) -> PathKey:
        path = path.resolved(base if _comes_from_file(document, key) else None, endpoint)
        return _with_split_of_key(path, key, document) if isinstance(path, DataPath) else path

    if imports and _names_a_class(values):
        code = checked(Cluster, values.get("cluster", {}), document, ("cluster",)).code
        make_own_code_importable(code and absolute(("cluster", "code"), code), base)
    spec = type(task) if task else _named_spec(document, imports)

    if "distill" in values:
        distill = checked(Distill, values["distill"], document, ("distill",))
        teacher = cast(ModelPath, absolute(("distill", "teacher"), distill.teacher))
        values = with_defaults(values, inherited_keys(teacher, values) if distill.inherit else {})
        values["distill"] = distill.model_copy(update={"inherit": False})
    lora_lr = _default_lora_lr(values, spec)
    values = with_defaults(with_defaults(values, {"optimizer": {"lr": lora_lr}} if lora_lr else {}), spec.defaults)
    values["model"] = checked(spec.Model, values.get("model", {}), document, ("model",))
    if isinstance(values["model"], Controls) and values["model"].is_constant:
        values = _as_one_step(values)
    values["data"] = checked_data(spec.Data, values.get("data", {}), document)
    values["optimizer"] = _checked_by_type(OPTIMIZERS, "optimizer", "adamw", values, document)
    values["schedule"] = _checked_by_type(SCHEDULES, "schedule", "constant", values, document)
    values.setdefault("output", f"runs/{values.get('name')}")
    experiment = with_paths(checked(Experiment, values, document), absolute)
    experiment = _with_scorers_folder(experiment, base)
    if lora_lr:
        experiment = experiment.with_lora_lr(lora_lr, is_default=True)
    try:
        bound = (task or _instance_for_check(spec)).bound_to(experiment)
        if experiment.data.named_sources and spec is not _UncheckedSpec:
            check_sources(bound)
        bound.check()
        if spec.needs_micro_batches and experiment.train.micro_batches is None:
            raise KeyProblem("train.micro_batches", _SET_MICRO_BATCHES)
        if imports:
            check_own_classes(experiment)
            check_scorers_import(experiment)
    except KeyProblem as problem:
        raise document.error(tuple(problem.key.split(".")), str(problem)) from None
    return experiment


class _UncheckedSpec(TaskSpec):
    """The stand-in for a user's task that is not imported. It takes any `model` and `data` keys."""

    Model = Unchecked
    Data = UncheckedData

    def check(self) -> None:
        pass


def _default_lora_lr(values: dict[str, Any], spec: type[TaskSpec]) -> float | None:
    """Returns the learning rate of a LoRA run for which neither its keys nor a user's task name one."""
    model, optimizer = values.get("model"), values.get("optimizer", {})
    has_lora = isinstance(model, dict) and model.get("lora") is not None
    is_unset = isinstance(optimizer, dict) and "lr" not in optimizer
    inherits_default = spec.defaults.get("optimizer") is TransformerSpec.defaults["optimizer"]
    return BuildSettings().lora_lr if has_lora and is_unset and inherits_default else None


def _as_one_step(values: dict[str, Any]) -> dict[str, Any]:
    """Shortens a run whose model is a constant, which has nothing to learn."""
    train = values.get("train", {})
    if isinstance(train, dict):
        train = {key: value for key, value in train.items() if key != "epochs"} | {"max_steps": 1}
    return values | {"train": train, "schedule": {}}


def _store_frames(document: Document) -> None:
    """Replaces each table in memory with the path of a file that holds it."""
    sources = value_at(document.values, "data", "sources")
    names = sources if isinstance(sources, dict) else ()
    for section, name in itertools.product([("data",), *(("data", "sources", each) for each in names)], SPLITS):
        key = (*section, name)
        value = value_at(document.values, *key)
        if isinstance(value, dict) and value and all(map(is_frame, value.values())):
            raise document.error(key, f"give one table, such as the item {quoted(next(iter(value)))}.")
        if is_frame(value):
            try:
                value_at(document.values, *section)[name] = write_frame(value, cache_root() / "tables").escaped()
            except InputError as error:
                raise document.error(key, str(error)) from None


def _with_split_of_key(path: DataPath, key: Key, document: Document) -> DataPath:
    """Returns the path with the split that its key picks, should it name a data set. Refuses a malformed hub URL."""
    try:
        HubAddress.of(path)
    except InputError as error:
        raise document.error(key, str(error)) from None
    return replace(path, split=split) if (split := split_of_key(key)) else path


def _comes_from_file(document: Document, key: Key) -> bool:
    """Returns whether the value of `key` was written in the experiment file, and not given as an override."""
    is_in_file = key in document.lines and not document.is_overridden(key)
    # A trial's values come as overrides, from the file's `sweep` section, which they remove.
    in_variants = (dotted(line[3:]) for line in document.lines if line[:2] == ("sweep", "variants"))
    is_swept = ("sweep", "space", dotted(key)) in document.lines or dotted(key) in in_variants
    return is_in_file or (("sweep",) in document.overridden and is_swept)


def _names_a_class(values: dict[str, Any]) -> bool:
    return any(re.search("[:.]", str(value)) for key, value in flattened(values) if key in _CLASS_KEYS)


def _with_scorers_folder(experiment: Experiment, base: Location | None) -> Experiment:
    """Notes where the scorers' modules lie, so that the stored experiment finds them from any working directory."""
    validation = experiment.validation
    if not validation.scorers or validation.scorers_folder or (base and not base.is_local):
        return experiment
    changed = validation.model_copy(update={"scorers_folder": PathKey(".").resolved(base, None)})
    return experiment.model_copy(update={"validation": changed})


def _named_spec(document: Document, imports: bool) -> type[TaskSpec]:
    name = str(document.values["task"])
    if ":" in name and not imports:
        return _UncheckedSpec
    try:
        return spec_class(name)
    except InputError as error:
        raise document.error(("task",), str(error)) from None


def _instance_for_check(spec: type[TaskSpec]) -> TaskSpec:
    """Returns an instance of a task on which `check` can be called.

    A task that was handed to a `Trainer` as an object may have a constructor with arguments. Its stored experiment
    names only the class, and must still load. The arguments are not known here, so the constructor is skipped:
    `check` then has the class's own attributes, and the experiment that `bound_to` gives it.
    """
    try:
        inspect.signature(spec).bind()
    except TypeError:
        return spec.__new__(spec)
    return spec()


def _checked_by_type(
    types: Mapping[str, type[S]], key: str, default: str, values: dict[str, Any], document: Document
) -> S:
    """Returns the `optimizer` or `schedule` section, as the class that its `type` key selects."""
    section = values.get(key, {})
    if isinstance(section, str):  # as Axolotl names its optimizer
        raise document.error((key,), f"expected a map. Give the name in {key}.type. {suggestion(section, types)}")
    name = section.get("type", default) if isinstance(section, dict) else default
    if isinstance(name, str) and IMPORT_PATH.fullmatch(name):
        return cast(S, checked(OwnOptimizer if key == "optimizer" else OwnSchedule, section, document, (key,)))
    if not isinstance(name, str) or name not in types:
        raise document.error((key, "type"), f"unknown {key} {quoted(name)}. {suggestion(str(name), types)}")
    return checked(types[name], section, document, (key,))
