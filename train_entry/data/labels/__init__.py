"""The labels of examples. A `LabelSet` holds those of a split, and `Labels` those of a model."""
