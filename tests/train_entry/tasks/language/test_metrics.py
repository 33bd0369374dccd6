import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from train_entry.tasks.chats.responses import Response
from train_entry.tasks.language.metrics import response_statistics, text_scores

PREDICTIONS = ["The cat sat on the mat.", "", "a dog, a dog_and 2 birds", "it rains in Paris today", "no"]
REFERENCES = ["the cat sat on a mat.", "nothing at all", "A dog and two birds", "it rains in Paris today", "yes !"]


def text_statistics(predictions, references, pattern):
    return response_statistics(list(map(Response, predictions)), list(map(Response, references)), pattern)


def scores(predictions, references, pattern=None):
    return text_scores(text_statistics(predictions, references, pattern))


def test_scores_equal_those_of_sacrebleu_and_rouge_score():
    names = ["rouge1", "rouge2", "rougeL"]
    rouge = list(map(RougeScorer(names).score, REFERENCES, PREDICTIONS))
    assert scores(PREDICTIONS, REFERENCES) == pytest.approx(
        {
            "bleu": sacrebleu.corpus_bleu(PREDICTIONS, [REFERENCES]).score,
            "chrf": sacrebleu.corpus_chrf(PREDICTIONS, [REFERENCES]).score,
            "exact_match": 0.2,
            **{name: np.mean([each[name].fmeasure for each in rouge]) for name in names},
        }
    )


@pytest.mark.parametrize("cut", [1, 2, 3, 4])
def test_any_division_into_batches_gives_the_same_bits(cut):
    first, second = (text_statistics(PREDICTIONS[part], REFERENCES[part], None) for part in np.s_[cut:, :cut])
    assert text_scores({name: first[name] + second[name] for name in first}) == scores(PREDICTIONS, REFERENCES)


@pytest.mark.parametrize(
    ("prediction", "reference", "rouge1"),
    [
        ("Привет, мир", "привет всем", 0.5),
        ("schön grün", "schon gru\u0308n", 0.5),
        ("किताब", "कातिब", 0),
        ("今天下雨", "今天下雪", 0.75),
    ],
)
def test_rouge_keeps_the_letters_of_every_script(prediction, reference, rouge1):
    assert scores([prediction], [reference])["rouge1"] == pytest.approx(rouge1)


@pytest.mark.parametrize(
    ("prediction", "reference", "pattern", "expected"),
    [
        (" Paris\n", "Paris", None, 1),
        ("paris", "Paris", None, 0),
        ("3 + 4 = 7\n#### 7", "It is seven.\n####  7", r"#### *(\d+)", 1),
        ("first 3, then 7", "7 and then 3", r"\d+", 0),
        ("first 3, then 7", "so 7", r"\d+", 1),
        ("no answer", "#### 7", r"#### (\d+)", 0),
        ("no answer", "nor here", r"#### (\d+)", 0),
        ("so #### 7", "7", r"#### (\d+)", 1),
        ("it is B", "(B)", r"\((\w)\)|is (\w)", 1),
    ],
)
def test_exact_match_compares_the_patterns_last_match(prediction, reference, pattern, expected):
    assert scores([prediction], [reference], pattern)["exact_match"] == expected
