"""The parts of `validate` that need torch: it tokenizes the data and measures the model, and loads no weights."""

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from train_entry.cache.cached_map import TOKEN_BLOCKS
from train_entry.commands.row_preview.rendering import as_model_gets_it, pieces, rendered
from train_entry.config.experiment import Experiment
from train_entry.console import ProgressLog
from train_entry.context import Context
from train_entry.data.encoded import Notes, Table
from train_entry.data.mixing.streams import map_sources
from train_entry.data.streams import Examples, Stream
from train_entry.data.token_files.pairs import corpus_of
from train_entry.distributed.devices import has_bf16
from train_entry.errors import InputError
from train_entry.models.language.other_parts import other_parts
from train_entry.models.memory.capacity import total_memory
from train_entry.models.memory.footprint import ModelSizes
from train_entry.models.memory.measuring import measure_model
from train_entry.models.pipeline import freeze
from train_entry.models.quantized.qlora import published_four_bits
from train_entry.models.sources import hub_commits
from train_entry.runs.build_settings import BuildSettings
from train_entry.tasks.capabilities import CountsTargets, Tokenizes
from train_entry.tasks.description import SAMPLES, all_splits
from train_entry.tasks.registry import task_of
from train_entry.tasks.transformer.task import TransformerTask


@dataclass(frozen=True)
class MeasuredModel:
    """What a model's config and tokenizer say about its size."""

    sizes: ModelSizes
    longest_example: int
    """The most tokens that an example can have, with those of a separate target."""
    stored_bytes: int
    """The size of the pretrained weights' files."""


@dataclass(frozen=True)
class Machine:
    """The devices of one node. `memory` is that of a GPU, or of the host if there is none, and may be unknown."""

    gpus: int
    memory: int | None
    has_bf16: bool

    def build_for(self, experiment: Experiment) -> BuildSettings:
        """Returns the settings that a first start would choose here."""
        return BuildSettings().with_precision(experiment.train.precision, self.has_bf16)


class BadData(InputError):
    """The tokenizer was loaded, and the data cannot be trained on with it."""


def preview(experiment: Experiment) -> dict[str, dict[str, Any]]:
    """Returns, by split and source, the pieces of the first examples and the lengths of all. It loads no weights."""
    task = _with_tokenizer(experiment)
    try:
        return {name: _facts_by_source(task, name, examples) for name, examples in all_splits(task).items()}
    except InputError as error:
        raise BadData(str(error)) from None


def preview_row(experiment: Experiment, example: Any) -> dict[str, Any]:
    """Returns the sequences that the model gets for one example. It loads no weights."""
    task = _with_tokenizer(experiment)
    try:
        return as_model_gets_it(task, example)
    except InputError as error:
        raise BadData(str(error)) from None


def measure(experiment: Experiment, machine: Machine) -> MeasuredModel:
    """Returns the sizes of the experiment's model."""
    task = task_of(experiment)
    assert isinstance(task, TransformerTask)
    task.context = Context(revisions=hub_commits(experiment))
    model, lora = task.model_without_weights(), task.model_keys.lora
    freeze(model, task.model_keys.freeze)
    for name in other_parts(model):
        model.get_submodule(name).requires_grad_(False)
    if lora and machine.build_for(experiment).base_dtype(task.model_keys.dtype) == "bf16":
        model.to(torch.bfloat16)  # with which some models run padded
    sizes = measure_model(model, experiment, "cuda" if machine.gpus else "cpu")
    if lora:
        sizes = replace(sizes, trained_weights=task.count_adapter_weights(model))
    stored = task.source.read_json() if task.source else {}
    if task.source:
        sizes = replace(sizes, four_bit_weights=published_four_bits(model, task.source.quantization()))
    is_16_bit = (stored.get("dtype") or stored.get("torch_dtype")) in ("bfloat16", "float16")
    longest = task.max_length + getattr(task, "max_target_length", 0)
    return MeasuredModel(sizes, longest, stored_bytes=(2 if is_16_bit else 4) * sizes.weights)


def this_machine(experiment: Experiment) -> Machine:
    """Returns what `podtrain run` would train the experiment on."""
    name = experiment.train.device
    if name == "cpu" or not isinstance(name, str) or not torch.cuda.is_available():
        return Machine(0, total_memory(torch.device("cpu")), has_bf16=False)
    gpus = [torch.device(name)] if ":" in name else [torch.device("cuda", n) for n in range(torch.cuda.device_count())]
    return Machine(len(gpus), min(map(total_memory, gpus)), all(map(has_bf16, gpus)))


def _with_tokenizer(experiment: Experiment) -> Any:
    """Returns the experiment's task, ready to tokenize."""
    task = task_of(experiment)
    assert isinstance(task, Tokenizes)
    task.context = Context(revisions=hub_commits(experiment))
    task.prepare_preview()
    _check_model_keys(task)
    return task


def _check_model_keys(task: object) -> None:
    """Raises `InputError` if `model.lora` or `model.freeze` names a part that the model lacks."""
    if isinstance(task, TransformerTask):
        model, keys = task.model_without_weights(), task.model_keys
        if keys.lora:
            task.count_adapter_weights(model)
        freeze(model, keys.freeze)


def _facts_by_source(task: Any, name: str, examples: Examples) -> dict[str, dict[str, Any]]:
    return map_sources(examples, lambda _, own: _facts(task, name, own))


def _facts(task: Any, name: str, examples: Examples) -> dict[str, Any]:
    if not isinstance(examples, Stream):  # token files
        first = [examples[index] for index in range(min(SAMPLES, len(examples)))]
        counts: dict[str, Any] = (
            {"target_tokens": task.count_targets(examples)} if isinstance(task, CountsTargets) else {}
        )
        if name == "train" and corpus_of(examples) is not None:
            counts["lengths"] = task.lengths(task.encode(examples, training=True))
        return counts | {"pieces": [pieces(task, ids) for ids in first]}
    lengths: Counter[int] = Counter()
    targets: Counter[str] = Counter()
    cut = split = rows = 0
    in_order = []
    progress, notes = ProgressLog(), Notes()
    for chunk in examples.chunks(TOKEN_BLOCKS):
        shard = task.tokenized(chunk)
        table = Table([shard])
        lengths.update(table["ids"].lengths.tolist())
        in_order.append(_trained_lengths(table))
        if "target_counts" in shard:
            targets["target_tokens"] += int(shard["target_counts"].sum())
        notes.add_table(table)
        cut, split, rows = cut + table.total("cut"), split + table.total("split"), rows + len(chunk)
        progress.update("Tokenizing %s: %s of %s rows.", name, f"{rows:,}", f"{len(examples):,}")
    if targets and not targets.total() and name != "test":
        raise InputError(
            f"No {name} example has a target within its first {task.max_length:,} tokens, so there is no loss. "
            "Raise data.max_length, or shorten the prompts."
        )
    tables = [Table([task.tokenized([example])]) for example in itertools.islice(examples, SAMPLES)]
    facts = {
        "tokens": sum(length * count for length, count in lengths.items()),
        **targets,
        "median": _median(lengths),
        "longest": max(lengths, default=0),
        "max_length": task.max_length,
        "cut": cut,
        "split": split,
        "pieces": [pieces(task, table["ids"][0]) if len(table) else [] for table in tables],
        "target_pieces": [pieces(task, table["target_ids"][0]) for table in tables if "target_ids" in table.columns],
        "rendered": rendered(task, tables[0]),
        "warnings": notes.warnings(len(examples)),
    }
    of_training = {"lengths": np.concatenate(in_order)} if name == "train" else {}
    return {key: value for key, value in facts.items() if value != []} | of_training


def _trained_lengths(table: Table) -> np.ndarray:
    """Returns the lengths as the batch plan gets them: with a separate target's, and none of a row without targets."""
    lengths = table["ids"].lengths
    if "target_ids" in table.columns:
        return lengths + table["target_ids"].lengths
    return lengths[table["target_spans"].lengths > 0] if "target_spans" in table.columns else lengths


def _median(lengths: Counter[int]) -> int:
    ordered = sorted(lengths)
    totals = itertools.accumulate(lengths[length] for length in ordered)
    return next((length for length, total in zip(ordered, totals, strict=True) if 2 * total >= lengths.total()), 0)
