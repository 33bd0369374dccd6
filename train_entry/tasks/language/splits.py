"""A language task's batches, and the splits from which a decoder's are drawn: tokenized examples, or token files."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from train_entry.console import log
from train_entry.data.encoded import Notes, Table
from train_entry.data.language.chats import Chat
from train_entry.data.streams import Examples
from train_entry.data.token_files.pairs import Corpus, sequence_lengths
from train_entry.errors import InputError
from train_entry.models.text.splitting import piece_sizes
from train_entry.models.text.tokens import Sequences, Tokens, concat_ranges, take_tokens
from train_entry.scorers.calling import ScorerRow
from train_entry.tasks.encoded import EncodedSplit
from train_entry.tasks.language.corpus_checks import check_vocabulary
from train_entry.tasks.language.generation import Prompts
from train_entry.tasks.language.tokenizing import opening_length


@dataclass(frozen=True)
class TextBatch:
    """Packed sequences, and whether each of their tokens is a target, (tokens,)."""

    tokens: Tokens
    is_target: np.ndarray
    prompts: Prompts | None
    """None in training."""
    sources: Tokens | None = None
    """What an encoder-decoder reads. Its `tokens` are the targets alone, and are empty in data without labels."""
    expert_shares: torch.Tensor | None = None
    """The share of the whole step's tokens that goes to each expert, (experts,), for the balancing loss."""


@dataclass(frozen=True)
class ShardSplit(EncodedSplit):
    """Tokenized examples. Training leaves out those that have no target, so that no step is without one."""

    is_raw_text: bool
    training: bool

    @functools.cached_property
    def has_targets(self) -> np.ndarray:
        """Whether each row of the table has a target, (rows,)."""
        return self.table["target_spans"].lengths > 0

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        lengths = self.table["ids"].lengths
        return lengths if self._kept is None else lengths[self._kept]

    def __len__(self) -> int:
        return len(self.lengths)

    def source_sizes(self) -> dict[str, int]:
        """Returns how many of the split's examples each source of a mixture has given."""
        rows = self.encoding.rows_by_source()
        ends = np.cumsum(list(rows.values()))
        sizes = np.diff(ends if self._kept is None else self._kept.searchsorted(ends), prepend=0)
        return dict(zip(rows, sizes.tolist(), strict=True))

    def take(self, indices: np.ndarray) -> tuple[Tokens, np.ndarray]:
        """Returns the sequences at `indices`, and whether each of their tokens is a target, (tokens,)."""
        rows, spans = self._rows(indices), self.table["target_spans"]
        tokens = take_tokens(self.table, rows)
        starts, ends = (spans.take(rows) + np.repeat(tokens.starts, spans.lengths[rows])).reshape(-1, 2).T
        is_target = np.zeros(len(tokens.ids), bool)
        is_target[concat_ranges(starts, ends - starts)] = True
        return tokens, is_target

    def prompts(self, indices: np.ndarray) -> Prompts | None:
        if "prompt_ids" not in self.table.columns:
            return None
        rows = self._rows(indices)
        references, tools = zip(*map(json.loads, self.table["references_and_tools"].texts(rows)), strict=True)
        return Prompts(take_tokens(self.table, rows, "prompt_ids"), rows, list(references), tools, self.is_raw_text)

    def scorer_rows(self, examples: Examples) -> dict[int, ScorerRow]:
        """Returns the chats among the examples by their rows in the table, where a document takes any number."""
        texts = self.table["references_and_tools"].texts(np.arange(len(self.table)))
        rows = [row for row, text in enumerate(texts) if json.loads(text)[0] is not None]
        chats = (each for each in examples if isinstance(each, Chat) and each.row.is_labelled)
        return dict(zip(rows, map(_scorer_row, chats), strict=True))

    @functools.cached_property
    def _kept(self) -> np.ndarray | None:
        """The rows of the table that the split has, or None if it has all."""
        return np.flatnonzero(self.has_targets) if self.training and not self.has_targets.all() else None

    def _rows(self, indices: np.ndarray) -> np.ndarray:
        return indices if self._kept is None else self._kept[indices]


class CorpusSplit:
    """The sequences of token files. A long one is split, and one of under two tokens, which has no target, left out."""

    def __init__(self, corpus: Corpus, sequences: Examples, tokenizer: Any, max_length: int) -> None:
        self.corpus = corpus
        check_vocabulary(corpus, tokenizer)
        lengths = sequence_lengths(corpus, sequences)
        if lengths.max() < 2:
            raise InputError(f"{corpus.files[0].data} has no sequence of two tokens or more, so there is no loss.")
        if short := int((lengths < 2).sum()):
            log.warning("%s sequences have fewer than two tokens, and are left out.", f"{short:,}")
        self._sequences = sequences
        self.lengths = lengths
        self._pieces: tuple[np.ndarray, np.ndarray] | None = None
        """The sequence of each piece and its start there, unless every sequence is one piece."""
        if short or lengths.max() > max_length:
            usable = np.where(lengths < 2, 0, lengths)
            counts, self.lengths = piece_sizes(usable, max_length)
            starts = self.lengths.cumsum() - self.lengths - np.repeat(usable.cumsum(dtype=np.int64) - usable, counts)
            self._pieces = np.repeat(np.arange(len(lengths)), counts), starts

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, indices: np.ndarray) -> tuple[Tokens, np.ndarray]:
        """Returns the sequences at `indices`, and whether each of their tokens is a target, (tokens,)."""
        ids = np.concatenate(list(map(self._ids, indices.tolist())), dtype=np.int64)
        tokens = Tokens(torch.from_numpy(ids), self.lengths[indices].astype(np.int64), host_ids=ids)
        is_target = np.ones(len(ids), bool)
        is_target[tokens.starts] = False
        return tokens, is_target

    def prompts(self, indices: np.ndarray) -> Prompts:
        each_ids = map(self._ids, indices.tolist())
        openings = Sequences.from_lists([ids[: opening_length(len(ids))].tolist() for ids in each_ids])
        tokens = Tokens(torch.from_numpy(openings.ids.astype(np.int64)), openings.lengths.astype(np.int64))
        return Prompts(tokens, indices, [None] * len(indices), is_raw_text=True)

    def _ids(self, index: int) -> np.ndarray:
        if self._pieces is None:
            return np.asarray(self._sequences[index])
        sequence, start = (int(each[index]) for each in self._pieces)
        return np.asarray(self._sequences[sequence][start : start + self.lengths[index]])


def _scorer_row(chat: Chat) -> ScorerRow:
    """Returns a chat as TRL would hold it: as messages if the data has those, and otherwise as texts."""
    index = chat.answer_index
    assert index
    before, answer = chat.messages[:index], chat.messages[index]
    if chat.kind == "messages":
        return ScorerRow(chat.row, before, [answer], is_chat=True)
    return ScorerRow(chat.row, before[-1]["content"], answer["content"])


def report_notes(table: Table, examples: int) -> None:
    """Logs the warnings that the shards of a split hold."""
    notes = Notes()
    notes.add_table(table)
    for warning in notes.warnings(examples):
        log.warning("%s", warning)
