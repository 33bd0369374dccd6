"""Entities in BIO, BIOES, BILOU or BMES tags, counted as conlleval counts them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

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
    return 2 * typed > len(others) or _is_bare(tags)


def unknown_prefixes(tags: Iterable[str]) -> set[str]:
    """Returns those of an entity tag set whose prefix belongs to no scheme, or lacks the type that the others have."""
    tags = set(tags)
    if _is_bare(tags):
        return tags - _PREFIXES - {"O"}
    return {tag for tag in tags if re.fullmatch(r"[^-]+-.+", tag) and not _TYPED.fullmatch(tag)} | (tags & _PREFIXES)


def is_outside(tag: str) -> bool:
    return _parts(tag)[1] is None


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Returns each entity's type, first word and end. A stray I- or M- opens an entity."""
    found = set()
    kind, start = None, 0
    for index, tag in enumerate([*tags, "O"]):
        prefix, its_kind = _parts(tag)
        if kind is not None and (its_kind != kind or prefix in "BSU"):
            found.add((kind, start, index))
            kind = None
        if kind is None:
            kind, start = its_kind, index
        if kind is not None and prefix in "ESLU":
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
    for kind in sorted((gold | chosen).keys() - {_UNTYPED}):
        scores |= _scores(f"/{kind}", gold[kind], chosen[kind], right[kind])
    return scores


def _is_bare(tags: set[str]) -> bool:
    """Part-of-speech tags may be single letters too, so B and S alone, say, do not make a scheme."""
    others = tags - {"O"}
    has_scheme = any(set(needed) <= tags for needed in ("BI", "BO", "IO", "BE", "BL"))
    return has_scheme and 2 * len(others & _PREFIXES) > len(others)


def _parts(tag: str) -> tuple[str, str | None]:
    """Returns a tag's prefix and its entity type, which is None outside an entity."""
    if match := _TYPED.fullmatch(tag):
        return match[1], match[2]
    return (tag, _UNTYPED) if tag in _PREFIXES else ("O", None)


def _scores(suffix: str, gold: int, chosen: int, right: int) -> dict[str, float]:
    ratios = {"precision": (right, chosen), "recall": (right, gold), "f1": (2 * right, gold + chosen)}
    return {name + suffix: part / whole if whole else 0.0 for name, (part, whole) in ratios.items()}
