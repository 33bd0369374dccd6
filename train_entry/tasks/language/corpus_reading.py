"""Opens token files for a task's spec. This module imports no torch, and NumPy only once data is read."""

from typing import Any

from train_entry.config.section import DataPath
from train_entry.data.streams import Examples


def read_corpus(path: DataPath) -> Examples | None:
    """Returns the sequences of the token files that the path names, or None if it names other data."""
    from train_entry.data.token_files.pairs import Corpus, TokenFile, token_prefixes

    prefixes = token_prefixes(path)
    return Corpus([TokenFile(prefix) for prefix in prefixes]) if prefixes else None


def describe_corpus(examples: Examples) -> dict[str, Any]:
    """Returns what `validate --data` says of the sequences of token files, and nothing for other examples."""
    from train_entry.data.token_files.pairs import corpus_of, sequence_lengths

    if (corpus := corpus_of(examples)) is None:
        return {}
    lengths = sequence_lengths(corpus, examples)
    return {"tokens": int(lengths.sum()), "longest": int(lengths.max())}
