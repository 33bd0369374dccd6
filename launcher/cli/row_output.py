"""Prints the row of `validate --data --row`."""

import json
from typing import Any

from train_entry.console import print_columns

_USES = {"train": "is for training", "val": "is for validation", "test": "is for testing"}
_TARGETS = ("labels", "targets")


def print_row(row: dict[str, Any]) -> None:
    """Prints what `describe_row` has found. Texts are whole, and in quotation marks, which show their spaces."""
    place = f"{row['file']}:{row['line']}" if row["file"] else f"Example {row['line']}"
    source = f", in the source {row['source']}" if row.get("source") else ""
    use = f"is left out. {row['left_out']}" if row["left_out"] else f"{_USES[row['split']]}{source}."
    for line in (f"{place} {use}", *row["notes"]):
        print_columns([(line,)])
    fields, sequences = dict(row["fields"]), row["sequences"]
    targets = [fields.pop(name) for name in _TARGETS if name in fields and sequences]
    if fields:
        print("\nAs it is read")
        print_columns([(f"  {name}", _as_json(value)) for name, value in fields.items()])
    for number, sequence in enumerate(sequences, start=1):
        which = f", sequence {number} of {len(sequences)}" if len(sequences) > 1 else ""
        trained = f", {sequence['target_tokens']:,} trained" if "target_tokens" in sequence else ""
        tokens = len(sequence["ids"]) + len(sequence.get("target_pieces", ()))
        print(f"\nAs the model gets it{which}: {tokens:,} tokens{trained}")
        lines = [("trained" if run["trained"] else "context", _as_json(run["text"])) for run in sequence["rendered"]]
        lines += [(name, " ".join(sequence[name])) for name in ("pieces", "target_pieces") if name in sequence]
        if number == len(sequences) and "word_pieces" not in row:
            lines += [("trained", _as_json(value)) for value in targets]
        print_columns([(f"  {name}", text) for name, text in lines])
    if "word_pieces" in row and targets:
        print()
        words = zip(fields["words"], map(" ".join, row["word_pieces"]), targets[0], strict=True)
        print_columns([(f"  {word}", *rest) for word, *rest in [("word", "pieces", "trained"), *words]])


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
