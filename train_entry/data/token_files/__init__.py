"""Corpora that are already tokenized. `TokenFile` reads a pair of files, and `TokenWriter` writes one."""

from train_entry.data.token_files.reader import (
    Corpus,
    TokenFile,
    TokenNotes,
    corpus_of,
    sequence_lengths,
    token_prefixes,
)
from train_entry.data.token_files.writer import TokenWriter

__all__ = ["Corpus", "TokenFile", "TokenNotes", "TokenWriter", "corpus_of", "sequence_lengths", "token_prefixes"]
