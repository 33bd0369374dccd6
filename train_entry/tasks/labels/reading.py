"""Names the labels in a spec's `label_columns`, and refuses those that look wrong. This module imports no torch."""

from collections.abc import Iterator

from train_entry.config.loop import Mode
from train_entry.config.section import KeyProblem
from train_entry.console import log
from train_entry.data.labels.keys import RowLabelKeys, labels_of_stream
from train_entry.data.labels.label_set import LabelSet
from train_entry.data.labels.mistakes import label_mistakes, merged_labels, multi_label_mistakes, spelling_mistakes
from train_entry.data.labels.multi_label import is_list
from train_entry.data.mixing.streams import Mixture, by_source, naming_source
from train_entry.data.reading import refuse_or_warn
from train_entry.data.streams import Examples, Stream
from train_entry.data.tables.rows import check_are_distinct
from train_entry.errors import InputError, quoted, suggestion
from train_entry.tasks.specs import Splits, StreamingSpec, reader_of


def is_multi_label(spec: StreamingSpec) -> bool:
    """Tells whether an example may have any number of labels."""
    return bool(getattr(spec.data_keys, "multi_label", False))


def label_metric_modes(multi_label: bool) -> dict[str, Mode]:
    """Returns the metrics of a task that labels whole rows."""
    return dict.fromkeys(("micro_f1", "macro_f1", "accuracy") if multi_label else ("accuracy", "f1", "mcc"), "max")


def label_set(spec: StreamingSpec, examples: Examples, as_written: bool = False) -> LabelSet:
    """Returns the labels of a split. With `as_written`, each spelling is a label, and declared names are ignored."""
    stream = spec.as_stream(examples)
    if isinstance(stream, Mixture):
        return stream.labels
    reader = reader_of(stream)
    return labels_of_stream(stream, reader.data_keys, reader.label_columns(), as_written)


def check_label_keys(spec: StreamingSpec, key: str) -> None:
    """Raises `KeyProblem` for keys that do not fit the label columns, which the experiment names in `key`."""
    columns, multi_label = spec.label_columns(), is_multi_label(spec)
    check_are_distinct(key, columns)
    if len(columns) > 1 and not multi_label:
        raise KeyProblem(key, "one label a row takes one column. For a column for each label, set data.multi_label.")
    if multi_label and spec.experiment.distill:
        raise KeyProblem("distill", "a student learns one label a row. Remove this, or data.multi_label.")
    spec.model_keys.check_loss_fits(bool(columns), multi_label)


def check_labels(spec: StreamingSpec, splits: Splits) -> None:
    """Refuses training labels that seem to be a mistake, or that `model.class_weights` does not fit."""
    labels = label_set(spec, splits.train)
    labels.check_all_are_declared()
    if merged := merged_labels(labels):
        log.warning("%s", merged)
    for mistake in _mistakes(spec, labels, splits.train):
        refuse_or_warn(mistake, spec.is_lenient)
    weights, known = spec.model_keys.class_weights, [*labels.counts, *(labels.declared or ())]
    if unknown := [name for name in (weights if isinstance(weights, dict) else ()) if name not in known]:
        hint = suggestion(unknown[0], known)
        raise InputError(f"model.class_weights: data.train has no label {quoted(unknown[0])}. {hint}")
    for examples in filter(None, (splits.train, splits.val)):
        check_has_labels(spec, examples)


def check_has_labels(spec: StreamingSpec, examples: Examples) -> None:
    """Refuses multi-label data in which no row has a label, which is how a withheld column looks."""
    for name, part in by_source(examples).items() if is_multi_label(spec) else ():
        with naming_source(name):
            if not (stream := spec.as_stream(part)).survey.labels:
                raise InputError(
                    f"No row has a label in {reader_of(stream).label_columns()[0]}. Check that the key names the right "
                    "column. If the labels are withheld, use `podtrain predict`."
                )


def _mistakes(spec: StreamingSpec, labels: LabelSet, train: Examples) -> Iterator[str]:
    if not is_multi_label(spec):
        yield from label_mistakes(labels, len(train), are_of_rows=isinstance(spec.data_keys, RowLabelKeys))
    else:
        for stream in map(spec.as_stream, by_source(train).values()):
            if not reader_of(stream).data_keys.label_separator:
                yield from (each for each in multi_label_mistakes(label_set(spec, stream)) if not _has_lists(stream))
    if not spec.experiment.distill:  # a teacher's labels are matched in any letter case
        yield from spelling_mistakes(labels)


def _has_lists(stream: Stream) -> bool:
    """Tells whether every row that has labels gives them as a list, which leaves no doubt where one ends."""
    spec = reader_of(stream)
    column = spec.label_columns()[0]
    cells = (example.row[column] for example in stream if spec.gold(example))
    return bool(stream.remembered("lists", lambda: all(map(is_list, cells))))
