"""The labels of examples. A `LabelSet` holds those of a split, and `Labels` those of a model."""

from train_entry.data.labels.keys import (
    LabelKeys,
    RowLabelKeys,
    lacks_class_label,
    read_label_names,
    without_unlabelled,
)
from train_entry.data.labels.label_set import Labels, LabelSet

__all__ = [
    "LabelKeys",
    "LabelSet",
    "Labels",
    "RowLabelKeys",
    "lacks_class_label",
    "read_label_names",
    "without_unlabelled",
]
