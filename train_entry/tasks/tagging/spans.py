"""Finds a prediction's words and entities in the text."""

import itertools
import statistics
from typing import Any

from train_entry.data.tagged import Sentence
from train_entry.tasks.tagging.entities import entities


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
