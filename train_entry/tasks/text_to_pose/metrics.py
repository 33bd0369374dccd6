"""Scores of glosses and poses."""

from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import LCSseq, Levenshtein
from sacrebleu.metrics import BLEU, CHRF


def gloss_scores(hypotheses: Sequence[list[str]], references: Sequence[list[str]]) -> dict[str, float]:
    """Returns BLEU, chrF, word error rate and ROUGE-L.

    BLEU and chrF are sacreBLEU's, from 0 to 100, with no further tokenising.
    """
    hypothesis_texts = [" ".join(tokens) for tokens in hypotheses]
    reference_texts = [" ".join(tokens) for tokens in references]
    orders = {"bleu": 4, "bleu1": 1, "bleu2": 2, "bleu3": 3}
    scorers = {name: BLEU(tokenize="none", force=True, max_ngram_order=order) for name, order in orders.items()}
    scores = {
        name: scorer.corpus_score(hypothesis_texts, [reference_texts]).score
        for name, scorer in {**scorers, "chrf": CHRF()}.items()
    }
    pairs = list(zip(hypotheses, references, strict=True))
    return scores | {
        "wer": sum(Levenshtein.distance(*pair) for pair in pairs) / max(1, sum(map(len, references))),
        "rouge": sum(2 * LCSseq.similarity(a, b) / max(1, len(a) + len(b)) for a, b in pairs) / len(pairs),
    }


def dtw(pose: np.ndarray, reference: np.ndarray) -> float:
    """Returns the L1 cost of the best time warp between two (frames, dim), divided by the reference's length."""
    best = np.full(len(reference) + 1, np.inf)
    best[0] = 0
    for frame in pose.astype(np.float64):
        costs = np.abs(reference - frame).sum(1)
        # A path enters this row at some column and then moves right, so a running minimum covers every path.
        entered, cumulative = np.minimum(best[1:], best[:-1]) + costs, costs.cumsum()
        best = np.concatenate([[np.inf], cumulative + np.minimum.accumulate(entered - cumulative)])
    return float(best[-1]) / len(reference)
