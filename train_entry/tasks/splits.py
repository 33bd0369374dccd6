"""Asks a spec for the splits of a run, or for the examples that a verb such as `evaluate` means."""

from train_entry.config.experiment import cache_of
from train_entry.config.section import DataPath
from train_entry.data.mixing.streams import Mixture
from train_entry.data.streams import Examples
from train_entry.errors import InputError
from train_entry.tasks.specs import Splits, StreamingSpec, TaskSpec


def checked_splits(spec: TaskSpec) -> Splits:
    """Returns the spec's splits. Refuses those of a user's task that ignore `data.sources`."""
    splits = spec.splits()
    are_mixed = all(isinstance(examples, Mixture | None) for examples in (splits.train, splits.val))
    if spec.data_keys.named_sources and not are_mixed:
        raise InputError(f"data.sources: {type(spec).__name__}.splits() must return the splits of super().splits().")
    return splits


def training_splits(spec: TaskSpec) -> Splits:
    """Returns the splits for a start of the run, which may find their counts in `data.cache`."""
    if isinstance(spec, StreamingSpec):
        spec.survey_cache = cache_of(spec.experiment)
    return checked_splits(spec)


def examples_of(spec: TaskSpec, data: DataPath | None, split: str, labelled: bool) -> Examples:
    """Returns the examples at the path `data`, or else those of the experiment's split of that name."""
    from train_entry.tasks.mixing import mixed_split  # which imports numpy

    data_config = spec.experiment.data
    split_paths = {"val": data_config.val, "test": data_config.test}
    is_mixed = bool(data_config.named_sources) and not data
    if path := None if is_mixed else data or split_paths.get(split):
        examples = spec.read(path, labelled)
        if not len(examples):  # for which a stream checks every row, before any is used
            advice = " If its rows are all marked as having no label, use predict." if labelled else ""
            raise InputError(f"{path} has no examples.{advice}")
    elif not (examples := (mixed_split(spec, split, labelled) if is_mixed else getattr(spec.splits(), split)) or ()):
        raise InputError(f"The experiment has no {split} data. Name a file with --data, or another --split.")
    if labelled:
        spec.check_can_be_scored(examples)
    if labelled and split == "test" and not path:
        rows = (getattr(example, "row", None) for example in examples)
        if unlabelled := next((row for row in rows if row and not row.is_labelled), None):
            raise unlabelled.error("this row has no label, so it cannot be scored. Use `podtrain predict`.")
    return examples
