"""Entities in BIO or BIOES tags, counted as conlleval counts them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

_TAG = re.compile(r"([BIESLU])-(.+)")


def marks_entities(tags: Iterable[str]) -> bool:
    """Whether most of a tag set, O aside, has a prefix such as B-."""
    others = set(tags) - {"O"}
    return 2 * sum(bool(_TAG.fullmatch(tag)) for tag in others) > len(others)


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each one's type, first word and end. A stray I- opens an entity."""
    found = set()
    kind, start = None, 0
    for index, tag in enumerate([*tags, "O"]):
        match = _TAG.fullmatch(tag)
        prefix, its_kind = match.groups() if match else ("O", None)
        if kind and (its_kind != kind or prefix in "BSU"):
            found.add((kind, start, index))
            kind = None
        if its_kind and not kind:
            kind, start = its_kind, index
        if kind and prefix in "ESLU":
            found.add((kind, start, index + 1))
            kind = None
    return found


def entity_counts(gold: Iterable[Sequence[str]], chosen: Iterable[Sequence[str]]) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = {
        "gold entities": Counter(),
        "chosen entities": Counter(),
        "right entities": Counter(),
    }
    for true, found in zip(map(entities, gold), map(entities, chosen), strict=True):
        for counter, spans in zip(counts.values(), (true, found, true & found), strict=True):
            counter.update(kind for kind, _, _ in spans)
    return counts


def entity_scores(counts: dict[str, Any]) -> dict[str, float]:
    """Over all entities, then for each type, as f1/person."""
    gold, chosen, right = (counts[f"{name} entities"] for name in ("gold", "chosen", "right"))
    scores = _scores("", gold.total(), chosen.total(), right.total())
    for kind in sorted(gold | chosen):
        scores |= _scores(f"/{kind}", gold[kind], chosen[kind], right[kind])
    return scores


def _scores(suffix: str, gold: int, chosen: int, right: int) -> dict[str, float]:
    ratios = {"precision": (right, chosen), "recall": (right, gold), "f1": (2 * right, gold + chosen)}
    return {name + suffix: part / whole if whole else 0.0 for name, (part, whole) in ratios.items()}
