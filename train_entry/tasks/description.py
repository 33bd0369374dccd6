"""Describes an experiment's data without a model, for `validate --data`."""

import itertools
from collections import Counter
from typing import Any

from train_entry.config.mixture import NO_SOURCE
from train_entry.console import log
from train_entry.data.mixing.streams import Mixture, map_sources
from train_entry.data.streams import Examples, Stream, rows_also_in
from train_entry.tasks.labels.reading import label_set
from train_entry.tasks.mixing import mixed_split
from train_entry.tasks.specs import StreamingSpec, TaskSpec
from train_entry.tasks.splits import checked_splits

SAMPLES = 3
"""How many of each split's first examples are shown."""


def all_splits(spec: TaskSpec) -> dict[str, Examples]:
    """Reads and checks the data, and returns the splits that have examples. `data.test` is read without labels."""
    read = checked_splits(spec)
    spec.check_data(read)
    splits = dict(vars(read))
    if spec.data_keys.named_sources:
        splits["test"] = mixed_split(spec, "test", labelled=False)
    elif spec.experiment.data.test:
        splits["test"] = spec.read(spec.experiment.data.test, labelled=False)
    return {name: examples for name, examples in splits.items() if examples}


def describe_splits(spec: TaskSpec) -> dict[str, dict[str, Any]]:
    """Returns the counts and the first examples of each split, and warns of held-out rows that are also in training.

    A mixture's split has its totals, and those facts for each of its `sources`.
    """
    splits, described = all_splits(spec), {}
    for name, examples in splits.items():
        facts, train = _counts(spec, examples), splits["train"]
        is_mixed = isinstance(examples, Mixture)
        of_sources = (
            map_sources(examples, lambda _, own: _with_sample(spec, own, _counts(spec, own))) if is_mixed else {}
        )
        if name != "train" and isinstance(examples, Stream) and isinstance(train, Stream):
            assert isinstance(spec, StreamingSpec)
            is_repeated = rows_also_in(train, examples, spec.content)
            facts["also_in_train"], start = int(is_repeated.sum()), 0
            for source, own in (of_sources or {NO_SOURCE: facts}).items():
                own["also_in_train"] = repeated = int(is_repeated[start : start + own["rows"]].sum())
                start += own["rows"]
                if repeated:
                    log.warning(
                        "%s of the %s %s rows%s are also in the training data, so scores on them will look too good.",
                        f"{repeated:,}",
                        f"{own['rows']:,}",
                        name,
                        source and f" of {source}",
                    )
        described[name] = facts | {"sources": of_sources} if is_mixed else _with_sample(spec, examples, facts)
    return described


def _counts(spec: TaskSpec, examples: Examples) -> dict[str, Any]:
    facts = {"rows": len(examples)} | ({} if isinstance(examples, Mixture) else spec.describe(examples))
    if isinstance(spec, StreamingSpec) and spec.label_columns():
        facts["labels"] = dict(Counter(label_set(spec, examples).counts).most_common())
    return facts


def _with_sample(spec: TaskSpec, examples: Examples, facts: dict[str, Any]) -> dict[str, Any]:
    return facts | {"sample": facts.get("sample", sample_of(spec, examples))}


def sample_of(spec: TaskSpec, examples: Examples) -> list[dict[str, Any]]:
    """Returns the input and the labels of the first few examples."""
    if not isinstance(spec, StreamingSpec):
        return [spec.shown(examples[index]) for index in range(min(SAMPLES, len(examples)))]
    first = list(itertools.islice(examples, SAMPLES))
    if not spec.label_columns():
        return list(map(spec.sample, first))
    names = label_set(spec, examples).names
    labels = ([names[label] for label in spec.gold(example) if label is not None] for example in first)
    return [spec.sample(each) | ({"labels": own} if own else {}) for each, own in zip(first, labels, strict=True)]
