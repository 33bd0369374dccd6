"""Entities in BIO, BIOES, BILOU or BMES tags, counted as conlleval counts them, and their places in the text."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from train_entry.data.tagged.sentences import Sentence
from train_entry.tasks.labels.metrics import label_scores

ENTITY_METRICS = ("precision", "recall", "f1")
_PREFIXES = frozenset("BIMESLU")
_TYPED = re.compile(r"([BIMESLU])-(.+)")
_UNTYPED = ""
"""The type of an entity whose tags are bare prefixes."""


def marks_entities(tags: Iterable[str]) -> bool:
    """Tells whether most of a tag set, O aside, has a prefix such as B-, or is such a prefix alone."""
    tags = set(tags)
    others = tags - {"O"}
    types = {tag[2:] for tag in others if tag.startswith("B-")}
    typed = sum(bool(_TYPED.fullmatch(tag)) or tag.partition("-")[2] in types for tag in others)
    return 2 * typed > len(others) or _is_untyped_scheme(tags)


def unknown_prefixes(tags: Iterable[str]) -> set[str]:
    """Returns the tags whose prefix belongs to no scheme, or that lack the entity type that the others have."""
    tags = set(tags)
    if _is_untyped_scheme(tags):
        return tags - _PREFIXES - {"O"}
    return {tag for tag in tags if re.fullmatch(r"[^-]+-.+", tag) and not _TYPED.fullmatch(tag)} | (tags & _PREFIXES)


def is_outside(tag: str) -> bool:
    """Tells whether scoring takes the tag for O."""
    return _parse(tag)[1] is None


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Returns each entity's type, first word and end. A stray I- or M- opens an entity."""
    found = set()
    entity_type, start = None, 0
    for index, tag in enumerate([*tags, "O"]):
        prefix, tag_type = _parse(tag)
        if entity_type is not None and (tag_type != entity_type or prefix in "BSU"):
            found.add((entity_type, start, index))
            entity_type = None
        if entity_type is None:
            entity_type, start = tag_type, index
        if entity_type is not None and prefix in "ESLU":
            found.add((entity_type, start, index + 1))
            entity_type = None
    return found


def entity_counts(gold: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]]) -> dict[str, Counter[str]]:
    """Counts the gold, predicted and correct entities of each type, from each sentence's tags."""
    counts = {f"{name} entities": Counter[str]() for name in ("gold", "predicted", "correct")}
    for gold_entities, found in zip(map(entities, gold), map(entities, predicted), strict=True):
        counts["gold entities"].update(entity_type for entity_type, _, _ in gold_entities)
        counts["predicted entities"].update(entity_type for entity_type, _, _ in found)
        counts["correct entities"].update(entity_type for entity_type, _, _ in gold_entities & found)
    return counts


def entity_scores(counts: dict[str, Any]) -> dict[str, float]:
    """Returns precision, recall and F1 over all entities, and for each type under names such as f1/person."""
    gold, predicted, correct = (counts[f"{name} entities"] for name in ("gold", "predicted", "correct"))
    scores = _scores("", gold.total(), predicted.total(), correct.total())
    for entity_type in sorted((gold | predicted).keys() - {_UNTYPED}):
        scores |= _scores(f"/{entity_type}", gold[entity_type], predicted[entity_type], correct[entity_type])
    return scores


def with_spans(sentence: Sentence, prediction: dict[str, Any], has_entities: bool) -> dict[str, Any]:
    """Adds the entities and, for a plain text, its words. Offsets count characters, and an end is exclusive.

    A sentence that came as words has the text that they make with single spaces between them.
    """
    text, offsets = sentence.text or " ".join(sentence.words), sentence.offsets
    if offsets is None:
        starts = itertools.accumulate((len(word) + 1 for word in sentence.words), initial=0)
        offsets = [(start, start + len(word)) for start, word in zip(starts, sentence.words, strict=False)]
    words = {} if sentence.text is None else {"tokens": sentence.words, "offsets": list(map(list, offsets))}
    if not has_entities:
        return words | prediction

    def span(entity_type: str, first: int, after: int) -> dict[str, Any]:
        start, end = offsets[first][0], offsets[after - 1][1]
        probability = statistics.fmean(prediction["probability"][first:after])
        return {"type": entity_type, "text": text[start:end], "start": start, "end": end, "probability": probability}

    found = sorted(entities(list(map(str, prediction["prediction"]))), key=lambda entity: entity[1])
    return words | prediction | {"entities": [span(*entity) for entity in found]}


def _is_untyped_scheme(tags: set[str]) -> bool:
    """Tells whether the tags are prefixes alone, such as B, I and O.

    Part-of-speech tags may be single letters too, so B and S alone, say, do not make a scheme.
    """
    others = tags - {"O"}
    has_scheme = any(set(needed) <= tags for needed in ("BI", "BO", "IO", "BE", "BL"))
    return has_scheme and 2 * len(others & _PREFIXES) > len(others)


def _parse(tag: str) -> tuple[str, str | None]:
    """Returns a tag's prefix and its entity type, which is None outside an entity."""
    if match := _TYPED.fullmatch(tag):
        return match[1], match[2]
    return (tag, _UNTYPED) if tag in _PREFIXES else ("O", None)


def _scores(suffix: str, gold: int, predicted: int, correct: int) -> dict[str, float]:
    scores = label_scores(gold, predicted, correct)
    return {name + suffix: scores[name] for name in ENTITY_METRICS}
