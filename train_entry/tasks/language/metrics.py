"""The metrics of target tokens and of generated texts, from statistics that add up exactly over batches."""

import functools
import math
import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from train_entry.console import log
from train_entry.tasks.base import Statistics
from train_entry.tasks.chats.responses import Response

_ROUGE = ("rouge1", "rouge2", "rougeL")
_KANA_AND_HAN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f]")


def target_statistics(target_counts: np.ndarray, correct: int) -> Statistics:
    """Returns what `language_scores` needs of a batch whose sequences have so many targets each, (sequences,)."""
    rows = int(np.count_nonzero(target_counts))
    return {"targets": int(target_counts.sum()), "target_rows": rows, "correct": correct}


def language_scores(statistics: Statistics, loss: float) -> dict[str, float]:
    """Returns the metrics of the target tokens, and those of the generations if there were any."""
    scores = {
        "perplexity": math.exp(min(loss, 700)),  # a higher loss would overflow a float
        "token_accuracy": statistics["correct"] / max(1, statistics["targets"]),
        "target_rows": statistics["target_rows"],
    }
    if "texts" not in statistics:
        return scores
    total = f"{statistics['texts']:,}"
    if cut := statistics["cut"]:
        log.info("%s of %s generations reached the length limit (model.generation.max_new_tokens).", f"{cut:,}", total)
    if unmatched := statistics["references_without_answer"]:
        log.warning(
            "validation.answer_pattern matches nothing in %s of %s references, so each of those is the answer whole.",
            f"{unmatched:,}",
            total,
        )
    return scores | text_scores(statistics) | {"generation_rows": statistics["texts"]}


def response_statistics(
    responses: Sequence[Response], references: Sequence[Response], pattern: str | None
) -> Statistics:
    """Returns what `text_scores` needs of one or more responses. `pattern` finds the answer that must match exactly."""
    predictions, targets = ([each.scored_text() for each in side] for side in (responses, references))
    rouge = list(map(_rouge_scorer().score, targets, predictions))
    answers = [reference.answer for reference in references if not reference.tool_calls]
    statistics: Statistics = {
        "texts": len(responses),
        "exact_match": sum(is_exact_match(*pair, pattern) for pair in zip(responses, references, strict=True)),
        "references_without_answer": sum(answer_in(answer, pattern) is None for answer in answers),
    }
    for name, scorer in _corpus_scorers().items():
        # sacreBLEU has no public way to the counts behind chrF.
        statistics[name] = np.sum(scorer._extract_corpus_statistics(predictions, [targets]), 0, np.int64)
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


def is_exact_match(response: Response, reference: Response, pattern: str | None = None) -> bool:
    """Tells whether a response has the reference's answer and its calls, in their order. Reasoning plays no part."""
    if [call.canonical() for call in response.tool_calls] != [call.canonical() for call in reference.tool_calls]:
        return False
    found = answer_in(response.answer, pattern)
    if (expected := answer_in(reference.answer, pattern)) is None:  # the reference may be the bare answer
        return reference.answer.strip() in (found, response.answer.strip())
    return found == expected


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
