"""A task's set of labels."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from train_entry.console import log
from train_entry.errors import InputError, listed, quoted


class Labels:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.ids: dict[str | None, int] = {name: index for index, name in enumerate(self.names)}
        self._integers = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name, re.ASCII) for name in self.names)

    @classmethod
    def of_training_data(cls, labels: Iterable[str]) -> "Labels":
        found = cls(sorted(set(labels)))
        if len(found) < 2:
            raise InputError(f"data.train has only the label {listed(map(quoted, found.names))}. It needs two or more.")
        if found._integers:
            return cls(sorted(found.names, key=int))
        spellings = Counter(name.casefold() for name in found.names)
        if alike := [name for name in found.names if spellings[name.casefold()] > 1]:
            log.warning("These labels differ only in letter case, and count as different: %s.", listed(alike))
        return found

    def __len__(self) -> int:
        return len(self.names)

    def encode(self, labels: Iterable[str | None]) -> list[int]:
        """Each label that the model does not know gets a negative number of its own."""
        unknown: dict[str | None, int] = {}
        return [
            self.ids[label] if label in self.ids else unknown.setdefault(label, -1 - len(unknown)) for label in labels
        ]

    def matching(self, labels: Collection[str], by_index: bool = True) -> dict[str, str]:
        """The model's name for each of a file's labels: by name, by name in any letter case, or else by index.

        Labels that podtrain found in training data are in an order of its own, so an index means nothing there.
        """
        by_folded = {name.casefold(): name for name in self.names}
        if len(by_folded) < len(self.names):
            by_folded = {}
        names = {label: label if label in self.ids else by_folded.get(label.casefold(), label) for label in labels}
        if not labels or any(name in self.ids for name in names.values()):
            return names
        if (
            by_index
            and not self._integers
            and all(re.fullmatch(r"\d{1,9}", label) and int(label) < len(self) for label in labels)
        ):
            return {label: self.names[int(label)] for label in labels}
        raise InputError(
            f"None of the data's labels ({listed(sorted(labels))}) is one of the model's ({listed(self.names)}). "
            f"Use the model's names{f', or their numbers from 0 to {len(self) - 1}' if by_index else ''}."
        )

    def report_unseen(self, labels: Iterable[str | None]) -> None:
        unseen = Counter(label for label in labels if label is not None and label not in self.ids)
        if unseen:
            counts = listed(f"{quoted(label)} ({count}x)" for label, count in unseen.most_common())
            log.warning("Labels that were not seen in training count as errors, and add no loss: %s.", counts)

    def value(self, index: int) -> str | int:
        """The label as a prediction gives it."""
        return int(self.names[index]) if self._integers else self.names[index]


def label_counts(labels: Iterable[str]) -> dict[str, int]:
    return dict(Counter(labels).most_common())
