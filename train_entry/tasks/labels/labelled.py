"""What the specs of tasks with labels share: naming the labels, and refusing those that look wrong."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from train_entry.console import log
from train_entry.data.labels import LabelSet, read_label_names
from train_entry.data.labels.mistakes import (
    label_mistakes,
    merged_labels,
    multi_label_mistakes,
    spelling_mistakes,
)
from train_entry.data.labels.multi_label import is_list
from train_entry.data.reading import refuse_or_warn
from train_entry.data.streams import Examples, Stream
from train_entry.errors import InputError, quoted, suggestion
from train_entry.models.config import LabelLoss
from train_entry.pod_contract import FIRST_RELEASE
from train_entry.tasks.base import Splits, StreamingSpec


class LabelledSpec(StreamingSpec):
    """The spec of a task whose `data` section has `LabelKeys`."""

    @property
    def is_multi_label(self) -> bool:
        return False

    def check(self) -> None:
        if isinstance(keys := self.model_keys, LabelLoss):
            keys.check_loss_fits(self.label_column() is not None, self.is_multi_label)
        super().check()

    def label_column(self) -> str | None:
        """Returns the name of the column that holds the labels, or None if this experiment has no labels."""
        raise NotImplementedError

    def label_set(self, examples: Examples, as_written: bool = False) -> LabelSet:
        """Returns the labels of a split. The first release took each spelling for a label, and knew of no names."""
        stream = self.as_stream(examples)
        counts = stream.survey.labels
        if as_written or not counts:
            return LabelSet.as_written(counts)
        if self.data_keys.label_names is not None:
            return LabelSet.with_given_names(counts, read_label_names(self.data_keys), stream.source.label_names)
        if stream.source.label_names:
            return LabelSet.with_stored_names(counts, stream.source.label_names)
        return LabelSet.with_equal_numbers_merged(counts)

    def training_labels(self, splits: Splits, as_written: bool) -> LabelSet:
        """Returns the labels of the training split, with a notice if a run keeps to the first release's reading."""
        labels = self.label_set(splits.train, as_written)
        if as_written and labels.names != self.label_set(splits.train).names:
            log.info(
                "Notice: this run keeps its labels as podtrain %s read them. A new run takes the data's own names for "
                "them, and counts equal numbers as one label.",
                FIRST_RELEASE,
            )
        return labels

    def label_counts(self, examples: Examples, names: Mapping[str, str]) -> tuple[dict[str, int], int]:
        """Returns how many units have each label, by the `names` of their spellings, and how many units there are."""
        written = self.as_stream(examples).survey.labels
        return LabelSet(written, names).counts, len(examples) if self.is_multi_label else sum(written.values())

    def label_coder(self, examples: Stream) -> Callable[[list[Any]], Any]:
        """Returns what makes a shard's column `labels`. A code is a label's place in the survey, and None is last."""
        import numpy as np

        from train_entry.data.encoded.columns import ragged

        codes = {label: code for code, label in enumerate([*examples.survey.labels, None])}

        def column(chunk: list[Any]) -> Any:
            gold = list(map(self.gold, chunk))
            values = np.fromiter(map(codes.__getitem__, itertools.chain.from_iterable(gold)), np.int64)
            return ragged("labels", values, np.array(list(map(len, gold))))

        return column

    def splits(self) -> Splits:
        splits = super().splits()
        labels = self.label_set(splits.train)
        labels.check_all_are_declared()
        if merged := merged_labels(labels):
            log.warning("%s", merged)
        for mistake in self._mistakes(labels, splits):
            refuse_or_warn(mistake, self.is_lenient)
        weights = getattr(self.model_keys, "class_weights", None)
        known = [*labels.counts, *(labels.declared or ())]
        if unknown := [name for name in (weights if isinstance(weights, dict) else ()) if name not in known]:
            hint = suggestion(unknown[0], known)
            raise InputError(f"model.class_weights: data.train has no label {quoted(unknown[0])}. {hint}")
        return splits

    def describe(self, examples: Examples) -> dict[str, Any]:
        return {"labels": dict(Counter(self.label_set(examples).counts).most_common())} if self.label_column() else {}

    def _mistakes(self, labels: LabelSet, splits: Splits) -> Iterator[str]:
        are_of_rows = "unlabelled" in type(self.data_keys).model_fields
        if not self.is_multi_label:
            yield from label_mistakes(labels, len(splits.train), are_of_rows)
        elif not self.data_keys.label_separator:
            yield from (each for each in multi_label_mistakes(labels) if not self._has_lists(splits.train))
        if not self.experiment.distill:  # a teacher's labels are matched in any letter case
            yield from spelling_mistakes(labels)

    def _has_lists(self, examples: Examples) -> bool:
        """Tells whether every row that has labels gives them as a list, which leaves no doubt where one ends."""
        stream, column = self.as_stream(examples), self.label_column()
        cells = (example.row[column] for example in stream if self.gold(example))
        return bool(stream.remembered("lists", lambda: all(map(is_list, cells))))
