"""Converts what releases 0.1.0 and 0.2.0 stored into today's terms. No other module names a release."""

import hashlib
from collections.abc import Mapping
from typing import Any

from train_entry.config.document import flattened
from train_entry.runs.build_settings import BuildSettings
from train_entry.storage import Location
from train_entry.storage.cache import remembered_digest
from train_entry.storage.records import digest

SAMPLED_ABOVE = 4 << 30
"""The size in bytes above which both releases hashed only samples of a file."""

_SETTINGS_OF_0_2_0 = BuildSettings(
    base_follows_precision=False,
    lora_lr=5e-5,
    keeps_tables_apart=False,
    trains_untrained_targets=False,
    keeps_other_parts=False,
    adds_balancing_loss=False,
    adapts_experts=False,
    always_lenient=True,
    guesses=[
        ("data.encoding", None, "cp1252"),
        ("data.encoding", None, "utf-16-le"),
        ("data.encoding", None, "utf-16-be"),
        ("data.encoding", "utf-16", "utf-16-le"),
        ("data.encoding", "utf-16", "utf-16-be"),
        ("data.quoting", None, True),
    ],
)
_SETTINGS_OF_0_1_0 = _SETTINGS_OF_0_2_0.replace(
    labels_as_written=True,
    adds_word_spaces=False,
    derives_config_values=False,
    borrows_padding_id=False,
    inherits_max_length=True,
    guesses=[*_SETTINGS_OF_0_2_0.guesses, ("data.token_column", None, 0), ("data.tag_column", None, -1)],
)
_GENERATION_METRICS_OF_0_2_0 = ("exact_match", "bleu", "chrf", "rouge1", "rouge2", "rougeL")


def with_build_settings(values: Any) -> Any:
    """Converts a run record or a model card of format 1, which named its release, to one that has its settings."""
    if not isinstance(values, dict) or values.get("format") != 1:
        return values
    release = values.get("first_version", "0.1.0")  # which stored no version
    settings = _SETTINGS_OF_0_1_0 if release == "0.1.0" else _SETTINGS_OF_0_2_0
    keys = values.get("identity") or dict(flattened(values.get("experiment") or {}))
    settings = settings.replace(precision=keys.get("train.precision", "fp32"))
    return values | {"format": 2, "first_version": release, "build": settings}


def has_outdated_scores(progress: Mapping[str, Any], task: str) -> bool:
    """Returns whether a checkpoint's scores may differ from those that this release would give the same weights.

    Release 0.2.0 stored no version in `progress`. It wrote some chats differently, and scored a generation as raw text.
    Its language models are known by their `token_accuracy`, so that a user's subclass counts too.
    """
    if progress.get("version") or not progress["best"] or "token_accuracy" not in progress["last_metrics"]:
        return False
    return task != "seq2seq" or progress["best"]["metric"].removeprefix("train_") in _GENERATION_METRICS_OF_0_2_0


def sampled_digest(files: list[Location]) -> str | None:
    """Returns the digest that both releases stored for the files, or None if that is today's `content_digest`."""
    large = [file for file in files if file.size() > SAMPLED_ABOVE]
    if not large:
        return None
    hashes = [_hash_samples(file) if file in large else remembered_digest(file) for file in files]
    return digest("".join(hashes).encode())


def _hash_samples(file: Location) -> str:
    """Returns the hash of a file's size and of 256 evenly spread MiB."""
    size = file.size()
    hasher = hashlib.sha256(str(size).encode())
    for index in range(256):
        start = (size - (1 << 20)) * index // 255
        hasher.update(file.read(start, start + (1 << 20)))
    return hasher.hexdigest()
