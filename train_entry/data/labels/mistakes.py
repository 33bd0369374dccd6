"""Finds labels that can be read, but are almost surely a mistake."""

import re
from collections import Counter
from collections.abc import Iterator

from train_entry.data.labels.label_set import NO_LABEL_MARKS, NUMBER, LabelSet
from train_entry.data.tables.rows import normalized_name
from train_entry.errors import listed, quoted

_FEWEST_ROWS_TO_JUDGE = 10
_BETWEEN_LABELS = re.compile(r"\s*[,;|]\s*")
_IF_CLASSES = "If the labels are classes as they stand, list them in data.label_names."


def merged_labels(labels: LabelSet) -> str | None:
    """Returns a warning if some labels are other spellings of one number."""
    merged = [f"{written} as {name}" for written, name in labels.names.items() if written != name]
    if not merged or labels.declared:
        return None
    return (
        f"Labels that are the same number count as one: {listed(merged, 4)}. "
        "To keep them apart, list them in data.label_names."
    )


def label_mistakes(labels: LabelSet, rows: int, are_of_rows: bool) -> Iterator[str]:
    """Yields a message for each sign that the training labels are not classes. `are_of_rows` is false for tags."""
    names = list(labels.counts)
    for mark in filter(labels.counts.__contains__, NO_LABEL_MARKS):
        others = set(names) - {mark}
        is_a_class = {"-1": others <= {"0", "1", "+1"} or "-2" in others, "-": "+" in others or not are_of_rows}
        if mark not in (labels.declared or ()) and (labels.declared or not is_a_class.get(mark)):
            units = "rows" if are_of_rows else "words"
            remedy = f"set data.unlabelled: [{quoted(mark)}]" if are_of_rows else "tag them, or remove their sentences"
            yield (
                f"{labels.counts[mark]:,} training {units} have the label {quoted(mark)}. "
                f"If it marks {units} that have no label, {remedy}. {_IF_CLASSES}"
            )
    if labels.declared or not are_of_rows or not names:
        return
    if all(map(NUMBER.fullmatch, names)) and any("." in name for name in labels.names):
        yield (
            f"The labels are numbers such as {listed(names, 3)}. "
            f"If they are scores, use task: regression, with data.targets. {_IF_CLASSES}"
        )
    elif rows >= _FEWEST_ROWS_TO_JUDGE and len(names) > 0.8 * rows:
        yield (
            f"The {rows:,} training rows have {len(names):,} different labels, so nearly every row has its own. "
            f"Check that the key names the column of labels. {_IF_CLASSES}"
        )
    if combined := [name for name in names if _is_combination(name, labels)]:
        yield (
            f"Labels such as {quoted(combined[0])} seem to hold several. "
            f"To read them as several, set data.multi_label: true. {_IF_CLASSES}"
        )


def spelling_mistakes(labels: LabelSet) -> Iterator[str]:
    """Yields a message if some labels seem to be one, in several spellings."""
    words = {name: normalized_name(name).rstrip(".") for name in labels.counts if any(map(str.isalpha, name))}
    spellings = Counter(words.values())
    alike = sorted(name for name, word in words.items() if spellings[word] > 1)
    if alike and not labels.declared:
        yield (
            f"These labels differ only in letter case, spacing or a full stop: {listed(map(quoted, alike))}. "
            f"Spell them alike. {_IF_CLASSES}"
        )


def multi_label_mistakes(labels: LabelSet) -> Iterator[str]:
    """Yields a message if some of the labels of rows that may have several are themselves several."""
    for name in labels.undeclared:
        separator = next((each for each in ",;| /+" if each in name), None)
        parts = name.split(separator) if separator else []
        # Science Fiction is a label of its own, also beside Science and Fiction.
        are_labels = separator != " " and all(part.strip() in labels.counts for part in parts)
        if parts and (all(map(str.isdecimal, parts)) or are_labels):
            yield (
                f"Labels such as {quoted(name)} seem to hold several. "
                f'To part them, set data.label_separator: "{separator}". {_IF_CLASSES}'
            )
            return


def _is_combination(name: str, labels: LabelSet) -> bool:
    parts = [part.strip("'\" ") for part in _BETWEEN_LABELS.split(name.strip("[]()"))]
    return len(parts) > 1 and (all(map(str.isdecimal, parts)) or all(part in labels.counts for part in parts))
