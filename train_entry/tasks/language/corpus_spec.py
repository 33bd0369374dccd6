"""The spec of a task that also reads token files. This module imports no torch."""

from typing import Any

from train_entry.config.section import DataPath
from train_entry.tasks.base import Examples, StreamingSpec


class CorpusSpec(StreamingSpec):
    """A task whose data is token files, or else what its `stream` reads."""

    def read(self, path: DataPath, labelled: bool = True) -> Examples:
        """Returns a `Corpus` if the path names token files, and otherwise a stream."""
        from train_entry.data.token_files import Corpus, TokenFile, token_prefixes

        if prefixes := token_prefixes(path):
            return Corpus([TokenFile(prefix) for prefix in prefixes])
        return super().read(path, labelled)

    def describe(self, examples: Examples) -> dict[str, Any]:
        from train_entry.data.token_files import corpus_of, sequence_lengths

        if (corpus := corpus_of(examples)) is None:
            return {}
        lengths = sequence_lengths(corpus, examples)
        return {"tokens": int(lengths.sum()), "longest": int(lengths.max())}
