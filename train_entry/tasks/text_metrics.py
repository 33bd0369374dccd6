"""Scores of generated texts, from statistics that add up exactly over batches."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from train_entry.tasks.base import Statistics

_ROUGE = ("rouge1", "rouge2", "rougeL")
_KANA_AND_HAN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f]")


def text_statistics(predictions: Sequence[str], references: Sequence[str], pattern: str | None) -> Statistics:
    """Returns what `text_scores` needs of one or more texts. `pattern` finds the answer that must match exactly."""
    pairs = list(zip(predictions, references, strict=True))
    rouge = [_rouge_scorer().score(reference, prediction) for prediction, reference in pairs]
    statistics: Statistics = {
        "texts": len(pairs),
        "exact_match": sum(_matches(*pair, pattern) for pair in pairs),
        "references_without_answer": sum(answer_in(reference, pattern) is None for reference in references),
    }
    for name, scorer in _corpus_scorers().items():
        # sacreBLEU has no public way to the counts behind chrF.
        statistics[name] = np.sum(scorer._extract_corpus_statistics(predictions, [references]), 0, np.int64)
    # A sum of floats would depend on how the texts were batched.
    return statistics | {name: sum(Fraction(each[name].fmeasure) for each in rouge) for name in _ROUGE}


def text_scores(statistics: Statistics) -> dict[str, float]:
    """Returns BLEU and chrF, from 0 to 100, and the means of exact match and ROUGE's F1, from 0 to 1."""
    means = {name: float(statistics[name] / statistics["texts"]) for name in ("exact_match", *_ROUGE)}
    scorers = _corpus_scorers().items()
    return {name: each._compute_score_from_stats(statistics[name].tolist()).score for name, each in scorers} | means


def answer_in(text: str, pattern: str | None) -> str | None:
    """Returns the pattern's last match, or the first group in it that matched. Without a pattern, it is the text."""
    if pattern is None:
        return text.strip()
    if not (matches := list(re.finditer(pattern, text))):
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()


def _matches(prediction: str, reference: str, pattern: str | None) -> bool:
    if (expected := answer_in(reference, pattern)) is None:  # the reference may be the bare answer
        return reference.strip() in (answer_in(prediction, pattern), prediction.strip())
    return answer_in(prediction, pattern) == expected


class _Words:
    """The tokenizer for ROUGE. It is rouge-score's own on ASCII, and keeps the letters of all other scripts."""

    def tokenize(self, text: str) -> list[str]:
        text = _KANA_AND_HAN.sub(r" \g<0> ", unicodedata.normalize("NFC", text).lower())
        return "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in text).split()


@functools.cache
def _corpus_scorers() -> dict[str, Any]:
    from sacrebleu.metrics import BLEU, CHRF

    return {"bleu": BLEU(force=True), "chrf": CHRF()}


@functools.cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(_ROUGE, tokenizer=_Words())
