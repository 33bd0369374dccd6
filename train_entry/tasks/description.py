"""Describes an experiment's data without a model, for `validate --data`."""

import itertools
from collections import Counter
from typing import Any

from train_entry.console import log
from train_entry.data.streams import Examples, Stream, rows_also_in
from train_entry.tasks.labels.reading import label_set
from train_entry.tasks.specs import StreamingSpec, TaskSpec

SAMPLES = 3
"""How many of each split's first examples are shown."""


def all_splits(spec: TaskSpec) -> dict[str, Examples]:
    """Reads and checks the data, and returns the splits that have examples. `data.test` is read without labels."""
    read = spec.splits()
    spec.check_data(read)
    splits = dict(vars(read))
    if spec.experiment.data.test:
        splits["test"] = spec.read(spec.experiment.data.test, labelled=False)
    return {name: examples for name, examples in splits.items() if examples}


def describe_splits(spec: TaskSpec) -> dict[str, dict[str, Any]]:
    """Returns the counts and the first examples of each split, and warns of held-out rows that are also in training."""
    splits, described = all_splits(spec), {}
    for name, examples in splits.items():
        facts = {"rows": len(examples)} | spec.describe(examples)
        if isinstance(spec, StreamingSpec) and spec.label_columns():
            facts["labels"] = dict(Counter(label_set(spec, examples).counts).most_common())
        train = splits["train"]
        if name != "train" and isinstance(examples, Stream) and isinstance(train, Stream):
            assert isinstance(spec, StreamingSpec)
            facts["also_in_train"] = repeated = rows_also_in(train, examples, spec.content)
            if repeated:
                log.warning(
                    "%s of the %s %s rows are also in the training data, so scores on them will look too good.",
                    f"{repeated:,}",
                    f"{len(examples):,}",
                    name,
                )
        described[name] = facts | {"sample": facts.get("sample", sample_of(spec, examples))}
    return described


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
