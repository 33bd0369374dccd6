"""The parts of `validate` that need torch: it tokenizes the data and measures the model, and loads no weights."""

import itertools
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from train_entry.cache.cached_map import TOKEN_BLOCKS
from train_entry.config.experiment import Experiment
from train_entry.console import ProgressLog
from train_entry.context import Context
from train_entry.data.encoded import Notes, Table
from train_entry.data.streams import Examples, Stream
from train_entry.distributed.sharding.layout import assign_fsdp_units, collect_weights
from train_entry.errors import InputError
from train_entry.models.config import Lora
from train_entry.models.language.sizes import ModelSizes
from train_entry.models.lora.targets import adapted_layers
from train_entry.models.pipeline import freeze
from train_entry.models.sources import hub_commits
from train_entry.tasks.capabilities import CountsTargets, Tokenizes
from train_entry.tasks.description import SAMPLES, all_splits
from train_entry.tasks.registry import task_of
from train_entry.tasks.transformer.task import TransformerTask

# With dropout, a layer also keeps its masks, and its values both before and after them.
_DROPOUT_FACTOR = 1.4


class BadData(InputError):
    """The tokenizer was loaded, and the data cannot be trained on with it."""


def preview(experiment: Experiment) -> dict[str, dict[str, Any]]:
    """Returns, for each split, the pieces of its first examples and the lengths of all. It loads no weights."""
    task = task_of(experiment)
    assert isinstance(task, Tokenizes)
    task.context = Context(revisions=hub_commits(experiment))
    task.prepare_preview()
    _check_model_keys(task)
    try:
        return {name: _facts(task, name, examples) for name, examples in all_splits(task).items()}
    except InputError as error:
        raise BadData(str(error)) from None


def measure(experiment: Experiment) -> ModelSizes:
    """Returns the sizes of the experiment's model."""
    task = task_of(experiment)
    assert isinstance(task, TransformerTask)
    task.context = Context(revisions=hub_commits(experiment))
    model, lora = task.model_without_weights(), task.model_keys.lora or Lora()
    config, head = model.config.get_text_config(decoder=True), model.get_output_embeddings()
    vocabulary, hidden_size = model.get_input_embeddings().weight.shape

    # A linear layer's input is kept for its gradient, and its output by the operation that follows.
    layers = [each for each in model.modules() if isinstance(each, nn.Linear | Conv1D) and each is not head]
    activations = sum(sum(layer.weight.shape) for layer in layers)
    of_experts = sum(sum(weight.shape[1:]) for weight in model.parameters() if weight.ndim == 3)
    activations += of_experts * (getattr(config, "num_experts_per_tok", None) or 0)
    if any(isinstance(module, nn.Dropout) and module.p for module in model.modules()) or lora.dropout:
        activations *= _DROPOUT_FACTOR
    adapted = [model.get_submodule(name) for name in adapted_layers(model, lora.targets, [])]
    blocks, rest = assign_fsdp_units(model, list(collect_weights(model, torch.device("meta")).values()))
    return ModelSizes(
        weights=model.num_parameters(),
        adapter_weights=lora.rank * sum(sum(layer.weight.shape) for layer in adapted),
        block_weights=max((sum(each.shape.numel() for each in block) for block in blocks.values()), default=0),
        weights_outside_blocks=sum(each.shape.numel() for each in rest),
        vocabulary=vocabulary,
        hidden_size=hidden_size,
        layers=getattr(config, "num_hidden_layers", None) or 1,
        # A token passes through the encoder or the decoder, and not both.
        activations=int(activations / 2 if model.config.is_encoder_decoder else activations),
        longest_example=task.max_length + getattr(task, "max_target_length", 0),
        is_encoder_decoder=model.config.is_encoder_decoder,
    )


def _check_model_keys(task: object) -> None:
    """Raises `InputError` if `model.lora` or `model.freeze` names a part that the model lacks."""
    if isinstance(task, TransformerTask):
        model, keys = task.model_without_weights(), task.model_keys
        if keys.lora:
            adapted_layers(model, keys.lora.targets, [])
        freeze(model, keys.freeze)


def _facts(task: Any, name: str, examples: Examples) -> dict[str, Any]:
    if not isinstance(examples, Stream):  # token files
        first = [examples[index] for index in range(min(SAMPLES, len(examples)))]
        counts = {"target_tokens": task.count_targets(examples)} if isinstance(task, CountsTargets) else {}
        return counts | {"pieces": [_pieces(task, ids) for ids in first]}
    lengths: Counter[int] = Counter()
    targets: Counter[str] = Counter()
    cut = split = rows = 0
    progress, notes = ProgressLog(), Notes()
    for chunk in examples.chunks(TOKEN_BLOCKS):
        shard = task.tokenized(chunk)
        table = Table([shard])
        lengths.update(table["ids"].lengths.tolist())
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
        "pieces": [_pieces(task, table["ids"][0]) if len(table) else [] for table in tables],
        "target_pieces": [_pieces(task, table["target_ids"][0]) for table in tables if "target_ids" in table.columns],
        "rendered": _rendered(task, tables[0]),
        "warnings": notes.warnings(len(examples)),
    }
    return {key: value for key, value in facts.items() if value != []}


def _rendered(task: Any, table: Table) -> list[dict[str, Any]]:
    """Returns the first sequence as text, in runs of tokens that are all trained or all not."""

    def decoded(ids: np.ndarray) -> str:
        return str(task.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False))

    if "target_ids" in table.columns:
        texts = [decoded(table["ids"][0]), decoded(table["target_ids"][0])]
    elif "target_spans" in table.columns:
        ids = table["ids"][0]
        # A run that is decoded alone may lose its first space, so each is what it adds to the text before it.
        prefixes = [decoded(ids[:end]) for end in (0, *table["target_spans"][0].tolist(), len(ids))]
        texts = [longer[len(shorter) :] for shorter, longer in itertools.pairwise(prefixes)]
    else:
        return []
    return [{"text": text, "trained": number % 2 == 1} for number, text in enumerate(texts) if text]


def _pieces(task: Any, ids: np.ndarray) -> list[str]:
    """Returns the token of each id. One that the tokenizer lacks, which a token file may hold, stays a number."""
    known = range(len(task.tokenizer))
    return [task.tokenizer.convert_ids_to_tokens(id_) if id_ in known else str(id_) for id_ in ids.tolist()]


def _median(lengths: Counter[int]) -> int:
    ordered = sorted(lengths)
    totals = itertools.accumulate(lengths[length] for length in ordered)
    return next((length for length, total in zip(ordered, totals, strict=True) if 2 * total >= lengths.total()), 0)
