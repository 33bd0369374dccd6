"""Checks that token files fit the model that is to train on them."""

from typing import Any

from train_entry.context import Context
from train_entry.data.token_files.pairs import Corpus, TokenFile
from train_entry.errors import InputError
from train_entry.models.text.splitting import vocabulary_digest


def check_vocabulary(corpus: Corpus, tokenizer: Any) -> None:
    """Refuses a file whose notes say that another tokenizer made it."""
    for file in corpus.files:
        if file.notes and file.notes.vocabulary != vocabulary_digest(tokenizer):
            raise InputError(f"{file.data} was made with another tokenizer than this model's. Set model.tokenizer.")


def check_ids(file: TokenFile, vocabulary_size: int, context: Context) -> None:
    """Refuses ids beyond the vocabulary. This is a collective, which reads the file only at the run's first start."""
    lowest, highest = context.ranks.run_on_main(
        lambda: context.cache.get_or_compute(["id range", file.data.url, file.data.version()], file.id_range)
    )
    if lowest < 0 or highest >= vocabulary_size:
        raise InputError(
            f"{file.data} holds the token id {lowest if lowest < 0 else highest}, beyond the vocabulary of "
            f"{vocabulary_size:,}. Set model.tokenizer to the one that made the file."
        )
