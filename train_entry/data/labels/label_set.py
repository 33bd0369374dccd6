"""The labels that a split has, those that a model has, and the matching of the two."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from train_entry.console import log
from train_entry.data.reading import refuse_or_warn
from train_entry.errors import InputError, listed, quoted

NO_LABEL_MARKS = ("-1", "-", "-100")
"""What data sets write in place of a label that is withheld or unknown."""

NUMBER = re.compile(r"[-+]?\d{1,30}(\.\d{1,30})?", re.ASCII)
_INDEX = re.compile(r"\d{1,9}", re.ASCII)


@dataclass(frozen=True)
class LabelSet:
    """The labels of one split."""

    written: Mapping[str, int]
    """How often each label occurs, as the files spell it."""
    names: Mapping[str, str]
    """The name that each spelling stands for."""
    declared: Sequence[str] | None = None
    """All names in order, if `data.label_names` or the data's own metadata gives them."""
    is_closed: bool = False
    """Whether training data may have no label but the declared ones."""

    @classmethod
    def as_written(cls, written: Mapping[str, int]) -> "LabelSet":
        """Takes each spelling for a label of its own."""
        return cls(written, {label: label for label in written})

    @classmethod
    def with_equal_numbers_merged(cls, written: Mapping[str, int]) -> "LabelSet":
        """Takes 2.6 and 2.60 for one label, under its shortest spelling. Codes such as 01 and 001 stay apart."""
        if not all(map(NUMBER.fullmatch, written)) or not any("." in label for label in written):
            return cls.as_written(written)
        shortest = {Decimal(label): label for label in sorted(written, key=lambda each: (-len(each), each))}
        return cls(written, {label: shortest[Decimal(label)] for label in written})

    @classmethod
    def with_stored_names(cls, written: Mapping[str, int], declared: Sequence[str]) -> "LabelSet":
        """Reads integers as indices of the names in a data set's metadata."""
        return cls(written, {label: _at_index(label, declared) for label in written}, declared)

    @classmethod
    def with_given_names(
        cls, written: Mapping[str, int], declared: Sequence[str], stored: Sequence[str] | None
    ) -> "LabelSet":
        """Reads integers as indices of `data.label_names`, unless some of those names are integers themselves.

        A file whose own `stored` names are among the declared ones has its integers read by those.
        """
        spelling = {name.casefold(): name for name in declared} | {name: name for name in declared}
        order = [spelling.get(name, spelling.get(name.casefold(), name)) for name in stored or ()]
        if not set(order) & set(declared):
            order = [] if any(map(_INDEX.fullmatch, declared)) else list(declared)
        return cls(written, {label: _at_index(label, order) for label in written}, declared, is_closed=True)

    @classmethod
    def union(cls, parts: Sequence["LabelSet"]) -> "LabelSet":
        """Joins the labels of several sources by their names. An order is kept only if all declare the same one."""
        counts = dict(sum((Counter(part.counts) for part in parts), Counter[str]()))
        if parts and parts[0].declared and all(part.declared == parts[0].declared for part in parts):
            return cls(counts, {name: name for name in counts}, parts[0].declared)
        return cls.with_equal_numbers_merged(counts)

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """How often each name occurs."""
        counts: Counter[str] = Counter()
        for label, count in self.written.items():
            counts[self.names[label]] += count
        return dict(counts)

    @property
    def undeclared(self) -> list[str]:
        """The names that occur, and are not among the declared ones."""
        return sorted(self.counts.keys() - set(self.declared or ()))

    def check_all_are_declared(self) -> None:
        """Refuses a training label that `data.label_names` lacks."""
        if self.is_closed and self.declared and self.undeclared:
            raise InputError(
                f"data.label_names has {len(self.declared)} names, and none for the label {quoted(self.undeclared[0])} "
                "of data.train. Labels count from 0. Add its name or, if it marks no label, set data.unlabelled."
            )


def _at_index(label: str, names: Sequence[str]) -> str:
    return names[int(label)] if _INDEX.fullmatch(label) and int(label) < len(names) else label


class Labels:
    """The names of a model's labels, in the order of its outputs."""

    def __init__(self, names: Sequence[str], are_declared: bool = False) -> None:
        self.names = list(names)
        self.are_declared = are_declared
        """Whether the data gave them this order, so that a file may name them by their numbers."""
        self.ids: dict[str | None, int] = {name: index for index, name in enumerate(self.names)}
        self._integers = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name, re.ASCII) for name in self.names)

    @classmethod
    def of_training_data(cls, labels: LabelSet) -> "Labels":
        """Returns the declared labels, or else the distinct ones, sorted: by value if all are integers."""
        if len(labels.counts) < 2:
            raise InputError(
                f"data.train has only the label {listed(map(quoted, labels.counts))}. It needs two or more."
            )
        if labels.declared:
            return cls([*labels.declared, *labels.undeclared], are_declared=True)
        found = cls(sorted(labels.counts))
        return cls(sorted(found.names, key=int)) if found._integers else found

    def __len__(self) -> int:
        return len(self.names)

    def encode(self, labels: Iterable[str | None]) -> list[int]:
        """Returns the id of each label. Each one that the model does not know gets a negative id of its own."""
        unknown: dict[str | None, int] = {}
        return [
            self.ids[label] if label in self.ids else unknown.setdefault(label, -1 - len(unknown)) for label in labels
        ]

    def matching(self, labels: LabelSet, by_index: bool) -> dict[str, str]:
        """Maps each of a file's labels, as written, to the model's: by name, by a similar name, or else by index.

        Pass `by_index=False` for labels that podtrain found in training data, whose order means nothing to the user.
        """
        are_indices = all(_INDEX.fullmatch(label) and int(label) < len(self) for label in labels.names)
        at_indices = {label: _at_index(label, self.names) for label in labels.names}
        # Declared names may be integers too, such as 1 and 2 for the numbers 0 and 1.
        if self.are_declared and are_indices and not labels.declared:
            if any(label not in self.ids for label in labels.names):
                return at_indices
            if any(label != name for label, name in at_indices.items()):
                raise InputError(
                    f"The labels {listed(sorted(labels.names))} may be names of the model's ({listed(self.names)}), or "
                    "their numbers from 0. For names, list the model's in data.label_names; for numbers, give a file "
                    "that has the ClassLabel names."
                )
        for names in (labels.names, {label: label for label in labels.names}):
            similar = self._similar_names(set(names.values()))
            if not names or any(name in self.ids for name in similar.values()):
                return {label: similar[name] for label, name in names.items()}
        by_index = by_index or self.are_declared
        if by_index and are_indices and not self._integers:
            return at_indices
        raise InputError(
            f"None of the data's labels ({listed(sorted(labels.counts))}) is one of the model's "
            f"({listed(self.names)}). Use the model's names"
            f"{f', or their numbers from 0 to {len(self) - 1}' if by_index else ''}."
        )

    def report_unseen(self, labels: LabelSet, names: Mapping[str, str], is_lenient: bool) -> None:
        """Warns of the labels that the model does not know, with their counts. `names` is what `matching` gave."""
        unseen: Counter[str] = Counter()
        for label, count in labels.written.items():
            if names[label] not in self.ids:
                unseen[names[label]] += count
        for mark in filter(unseen.__contains__, NO_LABEL_MARKS):
            refuse_or_warn(
                f"The label {quoted(mark)} was not seen in training, and would count as an error ({unseen[mark]}x). "
                "If it marks rows that have no label, remove them, or name it in data.unlabelled.",
                is_lenient,
            )
        if unseen:
            counts = listed(f"{quoted(label)} ({count}x)" for label, count in unseen.most_common())
            log.warning("Labels that were not seen in training count as errors, and add no loss: %s.", counts)

    def value(self, index: int) -> str | int:
        """Returns the label at `index` as a prediction shows it, which is an integer if all labels are."""
        return int(self.names[index]) if self._integers else self.names[index]

    def _similar_names(self, labels: Collection[str]) -> dict[str, str]:
        """Maps each label to the model's that differs from it at most in letter case, or in a number's spelling."""
        are_decimals = any("." in name for name in (*self.names, *labels))

        def folded(name: str) -> object:
            return Decimal(name) if are_decimals and NUMBER.fullmatch(name) else name.casefold()

        by_folded = {folded(name): name for name in self.names}
        if len(by_folded) < len(self.names):
            by_folded = {}
        return {label: label if label in self.ids else by_folded.get(folded(label), label) for label in labels}
