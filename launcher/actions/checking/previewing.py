"""`validate` checks that the inputs exist, and with `--data` shows the data as the model will get it."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from launcher.actions.checking.shares import describe_mixture
from train_entry.commands.row_preview.finding import find_row
from train_entry.config.document import dotted
from train_entry.config.experiment import Experiment
from train_entry.config.mixture import NO_SOURCE
from train_entry.config.section import ModelPath, is_on_hub
from train_entry.console import log, quietly
from train_entry.data.plan import BatchPlan
from train_entry.errors import InputError, PodtrainError
from train_entry.gc_settings import importing_torch
from train_entry.models.quantized.methods import quantization_of
from train_entry.runs.folder import RunFolder
from train_entry.runs.starting.adapter_bases import check_origin
from train_entry.runs.starting.identity import input_files, model_identity
from train_entry.storage import Location
from train_entry.storage.hub import hub_commit, hub_folder
from train_entry.storage.model_files import ADAPTER_CONFIG
from train_entry.tasks.description import describe_splits
from train_entry.tasks.registry import spec_of
from train_entry.tasks.specs import StreamingSpec

_NOT_SHOWN = "Pieces and lengths are not shown, and the model is not checked: %s"


def check_local_inputs(experiment: Experiment) -> None:
    """Checks that the local inputs exist. With a `cluster.pod`, a missing one may lie on a volume."""
    if origin := experiment.train.init_from:
        check_origin(origin, {})
    for named in experiment.inputs():
        if named.path.is_local and not is_on_hub(named.path):
            try:
                input_files(named.path, dotted(named.key))
            except InputError as error:
                if not experiment.cluster_config.pod:
                    raise
                log.warning("%s Pods must find it on a volume.", error)
            if isinstance(named.path, ModelPath):
                _check_quantization(named.path, dotted(named.key), named.path)


def describe_data(experiment: Experiment) -> tuple[dict[str, dict[str, Any]], np.ndarray | None]:
    """Reads the data, and returns the counts and first examples of each split, and each training example's length.

    It refuses what `run` would, as far as that shows without the model's weights.
    """
    spec = spec_of(experiment)
    splits, lengths = describe_splits(spec), {}
    if _can_reach_models(experiment) and isinstance(spec, StreamingSpec) and spec.has_tokenizer:
        for name, sources in _tokenized(experiment, lambda checks: checks.preview(experiment)).items():
            for source, facts in sources.items():
                if "lengths" in facts:
                    lengths[source] = facts.pop("lengths")
                _add_tokens(
                    splits[name]["sources"][source] if experiment.data.named_sources else splits[name], facts, source
                )
                if name == "train" and (longest := facts.get("longest")):
                    _check_fits_a_batch(experiment, min(longest, facts["max_length"]))
    if experiment.data.named_sources:
        return splits, describe_mixture(experiment, splits, lengths)
    return splits, lengths.get(NO_SOURCE)


def _add_tokens(described: dict[str, Any], facts: dict[str, Any], source: str) -> None:
    """Adds the `facts` that the tokenizer has given to those of a split or a source, and logs their warnings."""
    sample = described.pop("sample")
    for key in ("pieces", "target_pieces"):
        for example, pieces in zip(sample, facts.pop(key, ()), strict=False):
            example[key] = pieces
    if "rendered" in facts:
        sample[0]["rendered"] = facts.pop("rendered")
    for warning in facts.pop("warnings", ()):
        log.warning("%s%s", source and f"data.sources.{source}: ", warning)
    described |= facts | {"sample": sample}


def describe_row(experiment: Experiment, place: str) -> dict[str, Any]:
    """Returns the row that `--row` names, as it is read and as the model gets it."""
    spec = spec_of(experiment)
    row = find_row(spec, place)
    facts: dict[str, Any] = {
        name: getattr(row, name) for name in ("file", "line", "split", "source", "left_out", "fields")
    }
    facts["sequences"] = []
    has_tokenizer = isinstance(spec, StreamingSpec) and spec.has_tokenizer
    if not row.left_out and has_tokenizer and _can_reach_models(experiment):
        facts |= _tokenized(experiment, lambda checks: checks.preview_row(experiment, row.example))
    return facts | {"notes": row.notes + facts.get("notes", [])}


def _can_reach_models(experiment: Experiment) -> bool:
    """Refuses a model that does not exist. Returns False, with a warning, for one that only the pods may reach."""
    cluster = experiment.cluster_config
    for named in experiment.inputs():
        if isinstance(path := named.path, ModelPath):
            key, folder = dotted(named.key), Location(path.url, path.endpoint)
            try:
                if path.on_hub:
                    is_own_model = key in ("model.pretrained", "model.language_model")
                    revision = getattr(experiment.model, "revision", None) if is_own_model else None
                    folder = Location(str(hub_folder(path.url, hub_commit(path.url, revision, key), key, False, "")))
                elif RunFolder(path).exists():
                    model_identity(path, {}, key)
                else:
                    input_files(path, key)
            except PodtrainError as error:
                pods_have_more = cluster.pod if path.is_local and not path.on_hub else cluster.secrets
                if isinstance(error, InputError) and not pods_have_more:
                    raise
                log.warning(_NOT_SHOWN, error)
                return False
            _check_quantization(folder, key, path)
    return True


def _check_quantization(folder: Location, key: str, name: Location) -> None:
    """Refuses a model whose weights podtrain cannot expand. Its tokenizer or its chat template may still be used."""
    if key.endswith(("tokenizer", "chat_template")) or not (file := folder / "config.json").exists():
        return
    if (folder / ADAPTER_CONFIG).exists():  # the config beside an adapter says how its trainer held the base
        return
    with contextlib.suppress(ValueError, TypeError, AttributeError):  # transformers reports a damaged file
        quantization_of(dict(json.loads(file.read())), key, name)


def _check_fits_a_batch(experiment: Experiment, longest: int) -> None:
    BatchPlan(experiment.train, experiment.seed, 1, np.array([longest]))


def _tokenized(experiment: Experiment, preview: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """Returns what `preview` does with the module that tokenizes, or nothing if the tokenizer is out of reach."""
    with importing_torch():
        from train_entry.commands import checks

    try:
        with quietly():  # the data has been read once, and has given its warnings
            return preview(checks)
    except PodtrainError as error:
        # A user's task may build another model than the stock one that was refused.
        if isinstance(error, checks.BadData if experiment.has_own_task else InputError):
            raise
        log.warning(_NOT_SHOWN, error)
        return {}
