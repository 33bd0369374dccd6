"""A task's set of labels."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from train_entry.console import log
from train_entry.errors import InputError, listed, quoted


class Labels:
    """The names of a model's labels, in the order of its outputs."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.ids: dict[str | None, int] = {name: index for index, name in enumerate(self.names)}
        self._integers = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name, re.ASCII) for name in self.names)

    @classmethod
    def of_training_data(cls, labels: Iterable[str]) -> "Labels":
        """Returns the distinct labels, sorted: by value if all are integers, and else as text."""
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
        """Returns the id of each label. Each one that the model does not know gets a negative id of its own."""
        unknown: dict[str | None, int] = {}
        return [
            self.ids[label] if label in self.ids else unknown.setdefault(label, -1 - len(unknown)) for label in labels
        ]

    def matching(self, labels: Collection[str], by_index: bool = True) -> dict[str, str]:
        """Maps each of a file's labels to the model's: by name, by name in any letter case, or else by index.

        Pass `by_index=False` for labels that podtrain found in training data, whose order means nothing to the user.
        """
        by_folded = {name.casefold(): name for name in self.names}
        if len(by_folded) < len(self.names):
            by_folded = {}
        names = {label: label if label in self.ids else by_folded.get(label.casefold(), label) for label in labels}
        if not labels or any(name in self.ids for name in names.values()):
            return names
        are_indices = all(re.fullmatch(r"\d{1,9}", label) and int(label) < len(self) for label in labels)
        if by_index and are_indices and not self._integers:
            return {label: self.names[int(label)] for label in labels}
        raise InputError(
            f"None of the data's labels ({listed(sorted(labels))}) is one of the model's ({listed(self.names)}). "
            f"Use the model's names{f', or their numbers from 0 to {len(self) - 1}' if by_index else ''}."
        )

    def report_unseen(self, labels: Iterable[str | None]) -> None:
        """Warns of the labels that the model does not know, with their counts."""
        unseen = Counter(label for label in labels if label is not None and label not in self.ids)
        if unseen:
            counts = listed(f"{quoted(label)} ({count}x)" for label, count in unseen.most_common())
            log.warning("Labels that were not seen in training count as errors, and add no loss: %s.", counts)

    def value(self, index: int) -> str | int:
        """Returns the label at `index` as a prediction shows it, which is an integer if all labels are."""
        return int(self.names[index]) if self._integers else self.names[index]


def label_counts(labels: Iterable[str]) -> dict[str, int]:
    """Returns how often each label occurs, the most common first."""
    return dict(Counter(labels).most_common())
