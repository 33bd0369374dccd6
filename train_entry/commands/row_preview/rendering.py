"""Turns a tokenized example back into text, with its targets marked."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from train_entry.data.encoded import Notes, Table
from train_entry.models.text.splitting import piece_sizes
from train_entry.tasks.capabilities import CountsTargets
from train_entry.tasks.masked_lm.spec import MaskedLMSpec
from train_entry.tasks.probe.spec import ProbeSpec


def as_model_gets_it(task: Any, example: Any) -> dict[str, Any]:
    """Returns the `sequences` that a task with a tokenizer makes of an example, and `notes` on what it did to them.

    `left_out` says why the model gets none of it.
    """
    notes = []
    if isinstance(task, MaskedLMSpec):
        share = f"{100 * task.data_keys.mask_probability:g}%"
        notes.append(f"Each epoch masks another {share} of these tokens, and those are trained.")
    if isinstance(example, np.ndarray):
        return {"notes": notes} | _of_token_file(task, example)
    is_embedded_apart = isinstance(task, ProbeSpec) and example.pair is not None
    parts = [replace(example, text=text, pair=None) for text in example.texts] if is_embedded_apart else [example]
    table = Table([task.tokenized(parts)])
    sequences = [each for index in range(len(table)) for each in _sequences(task, table, index)]
    found = {"sequences": sequences, "notes": notes + _notes(task, table, len(sequences))}
    if "word_starts" in table.columns:
        own = pieces(task, table["ids"][0])
        places = zip(table["word_starts"][0], table["word_lengths"][0], strict=True)
        found["word_pieces"] = [own[start : start + length] for start, length in places]
    if "target_spans" in table.columns and example.row.is_labelled and not table["target_spans"].lengths.any():
        return found | {"left_out": "It has no target."}
    return found


def rendered(task: Any, table: Table, index: int = 0) -> list[dict[str, Any]]:
    """Returns a sequence as text, in runs of tokens that are all trained or all not. It is empty without targets."""
    if "target_ids" in table.columns:
        return _runs([_decoded(task, table["ids"][index]), _decoded(task, table["target_ids"][index])])
    if "target_spans" in table.columns:
        return _runs_between(task, table["ids"][index], table["target_spans"][index].tolist())
    return []


def pieces(task: Any, ids: np.ndarray) -> list[str]:
    """Returns the token of each id. One that the tokenizer lacks, which a token file may hold, stays a number."""
    known = range(len(task.tokenizer))
    return [task.tokenizer.convert_ids_to_tokens(id_) if id_ in known else str(id_) for id_ in ids.tolist()]


def _sequences(task: Any, table: Table, index: int) -> list[dict[str, Any]]:
    """Returns the sequences of one row of the table, which are several for a sentence that is tagged in windows."""
    ids = table["ids"][index]
    if "window_lengths" in table.columns:
        return [_sequence(task, each) for each in np.split(ids, table["window_lengths"][index].cumsum()[:-1])]
    found = _sequence(task, ids, rendered(task, table, index))
    if "target_ids" in table.columns:
        found["target_pieces"] = pieces(task, table["target_ids"][index])
    if "target_counts" in table.columns:
        found["target_tokens"] = int(table["target_counts"][index])
    return [found]


def _sequence(task: Any, ids: np.ndarray, runs: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    return {"ids": ids.tolist(), "pieces": pieces(task, ids), "rendered": runs or _runs([_decoded(task, ids)])}


def _of_token_file(task: Any, ids: np.ndarray) -> dict[str, Any]:
    predicts_next = isinstance(task, CountsTargets)
    if len(ids) < 1 + predicts_next:
        return {"left_out": "The sequence is too short to have a target."}
    if not predicts_next:
        return {"sequences": [_sequence(task, ids)]}
    parts = np.split(ids, piece_sizes(np.array([len(ids)]), task.max_length)[1].cumsum()[:-1])
    each_runs = (_runs_between(task, part, [1, len(part)]) for part in parts)
    sequences = zip(parts, each_runs, strict=True)
    return {"sequences": [_sequence(task, part, runs) | {"target_tokens": len(part) - 1} for part, runs in sequences]}


def _notes(task: Any, table: Table, sequences: int) -> list[str]:
    limit, notes = f"{task.max_length:,} tokens (data.max_length)", Notes()
    notes.add_table(table)
    found = [problem[0].upper() + problem[1:] for problem in notes.problems]
    if table.total("split"):
        found.append(f"It is over {limit}, and is split into {sequences:,} sequences.")
    if table.total("cut") and "target_spans" not in table.columns:  # a decoder's own note says more
        found.append(f"{'A word' if 'word_starts' in table.columns else 'The input'} is over {limit}, and is cut.")
    if table.total("cut_targets"):
        found.append(f"The target is over {task.max_target_length:,} tokens (data.max_target_length), and is cut.")
    return found


def _runs_between(task: Any, ids: np.ndarray, borders: list[int]) -> list[dict[str, Any]]:
    # A run that is decoded alone may lose its first space, so each is what it adds to the text before it.
    prefixes = [_decoded(task, ids[:end]) for end in (0, *borders, len(ids))]
    return _runs([longer[len(shorter) :] for shorter, longer in itertools.pairwise(prefixes)])


def _runs(texts: list[str]) -> list[dict[str, Any]]:
    return [{"text": text, "trained": number % 2 == 1} for number, text in enumerate(texts) if text]


def _decoded(task: Any, ids: np.ndarray) -> str:
    return str(task.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False))
