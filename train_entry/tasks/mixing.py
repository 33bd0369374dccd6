"""Reads the splits of `data.sources`. Each source is read by a copy of the spec that has the source's own keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from train_entry.config.mixture import NO_SOURCE, SPLITS
from train_entry.data.labels.keys import labels_of_stream
from train_entry.data.labels.label_set import LabelSet
from train_entry.data.mixing.streams import Mixture, naming_source
from train_entry.data.reading import refuse_or_warn
from train_entry.data.splits import split
from train_entry.data.streams import Examples, Stream
from train_entry.data.token_files.pairs import corpus_of
from train_entry.errors import InputError, listed

if TYPE_CHECKING:
    from train_entry.tasks.specs import StreamingSpec


def mixed_splits(spec: StreamingSpec) -> tuple[Mixture, Mixture | None, Mixture | None]:
    """Returns the training and validation examples of all sources, and the test rows of their split columns."""
    found: list[dict[str, Stream]] = [{}, {}, {}]
    training = spec.data_keys.sources_with("train")
    for name in (NO_SOURCE, *spec.data_keys.named_sources):
        own, trains = spec.of_source(name), name in training
        with naming_source(name):
            if trains or (own.data_keys.train and not own.data_keys.val):
                train, val, test = split(own.data_keys, own.read)
            else:
                train, val, test = None, _read_file(own, "val", labelled=True), None
            for parts, examples in zip(found, (train if trains else None, val, test), strict=True):
                if examples is not None:
                    parts[name] = _as_stream(own, examples)
    train, val, test = (_mixture(spec, parts) for parts in found)
    assert train is not None
    _check_labels_agree(spec, _label_sets(spec, train.parts))
    return train, val, test


def mixed_split(spec: Any, name_of_split: str, labelled: bool) -> Mixture | None:
    """Returns one split of all sources that have it. It reads a training file only if the split lies there."""
    parts = {}
    for name in spec.data_keys.sources_with(name_of_split):
        own = spec.of_source(name)
        with naming_source(name):
            examples = None if name_of_split == "train" else _read_file(own, name_of_split, labelled)
            if examples is None:
                # A validation file is not needed here, and a prediction's pods may not have it.
                examples = split(own.data_keys.model_copy(update={"val": None}), own.read)[SPLITS.index(name_of_split)]
            if examples is not None:
                parts[name] = _as_stream(own, examples)
    return _mixture(spec, parts)


def _read_file(spec: StreamingSpec, key: str, labelled: bool) -> Examples | None:
    """Returns the examples of the key `val` or `test`, or None if it is not set."""
    if (path := getattr(spec.data_keys, key)) is None:
        return None
    if not len(examples := spec.read(path, labelled)):
        raise InputError(f"data.{key}: {path} has no examples.")
    return examples


def _as_stream(spec: StreamingSpec, examples: Examples) -> Stream:
    if corpus_of(examples) is not None:
        raise InputError("token files cannot be mixed. Name the texts, whose tokens data.cache keeps.")
    return spec.as_stream(examples)


def _mixture(spec: StreamingSpec, parts: Mapping[str, Stream]) -> Mixture | None:
    return Mixture(parts, _label_sets(spec, parts), spec.relabelled) if parts else None


def _label_sets(spec: StreamingSpec, parts: Mapping[str, Stream]) -> dict[str, LabelSet]:
    found = {}
    for name, part in parts.items():
        own = spec.of_source(name)
        if columns := own.label_columns():
            with naming_source(name):
                found[name] = labels_of_stream(part, own.data_keys, columns)
    return found


def _check_labels_agree(spec: StreamingSpec, label_sets: Mapping[str, LabelSet]) -> None:
    """Refuses a label that a source's own names lack, and bare numbers beside another source's names."""
    for name, labels in label_sets.items():
        with naming_source(name):
            labels.check_all_are_declared()
    found = {name: labels.counts for name, labels in label_sets.items() if labels.counts}
    numbered = [name for name in found if all(map(str.isdecimal, found[name])) and not label_sets[name].declared]
    named = [name for name in found if not any(map(str.isdecimal, found[name]))]
    if numbered and named:
        refuse_or_warn(
            f"data.sources.{numbered[0]}: its labels are numbers ({listed(sorted(found[numbered[0]]))}), and those of "
            f"{named[0]} are names ({listed(sorted(found[named[0]]))}), so they would be different labels. "
            "Name them in its label_names.",
            spec.is_lenient,
        )
