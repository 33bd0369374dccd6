"""Entity scores in every tagging scheme, against the spans that the tags were written from."""

import itertools
import json
import random

import pytest

from tests.support.inference import printed
from tests.support.processes import podtrain, write_experiment
from tests.support.training import fit, folder_of
from train_entry import InputError
from train_entry.tasks.tagging.entities import entity_counts, entity_scores, marks_entities

# The prefixes of an entity of one word, and of the first, the inner and the last words of a longer one.
SCHEMES = {"BIO": "BBII", "BIOES": "SBIE", "BILOU": "UBIL", "BMES": "SBME"}
LENGTH = 8


def random_spans(generator, types):
    borders = sorted({0, LENGTH, *generator.sample(range(LENGTH), 3)})
    return {(generator.choice(types), *span) for span in itertools.pairwise(borders) if generator.random() < 0.7}


def tags_of(spans, scheme):
    tags, (single, first, inner, last) = ["O"] * LENGTH, SCHEMES[scheme]
    for kind, start, end in spans:
        prefixes = single if end - start == 1 else first + inner * (end - start - 2) + last
        tags[start:end] = [f"{prefix}-{kind}" if kind else prefix for prefix in prefixes]
    return tags


@pytest.mark.parametrize("types", [["PER", "creative-work"], [""]], ids=["typed", "bare"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_scores_are_those_of_the_spans(scheme, types):
    generator = random.Random(0)
    gold, chosen = ([random_spans(generator, types) for _ in range(300)] for _ in range(2))
    written = [[tags_of(spans, scheme) for spans in each] for each in (gold, chosen)]
    assert marks_entities(itertools.chain(*written[0]))
    right = sum(len(ours & theirs) for ours, theirs in zip(gold, chosen, strict=True))
    scores = entity_scores(entity_counts(*written))
    assert right and scores["precision"] == right / sum(map(len, chosen))
    assert scores["recall"] == right / sum(map(len, gold))
    assert {name for name in scores if name.startswith("f1")} == {"f1", *(f"f1/{kind}" for kind in types if kind)}


def tagged(values, folder, sentences):
    rows = [{"tokens": ["cat", "dog", "red", "bird", "runs"][: len(tags)], "tags": tags} for tags in sentences]
    (folder / "tags.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return values | {"data": {"train": str(folder / "tags.jsonl"), "val": str(folder / "tags.jsonl")}}


@pytest.mark.parametrize(
    ("learned", "shorter"),
    [("B-x M-x M-x E-x O", "B-x M-x E-x O O"), ("B I I I O", "B I I O O")],
    ids=["BMES", "bare"],
)
def test_an_entity_with_another_end_is_wrong(make, tmp_path, learned, shorter):
    values = tagged(make("tagging"), tmp_path, [learned.split()])
    fit(values, {"validation.metric": "f1", "train.epochs": 30, "validation.every_steps": 30, "model.dropout": 0.0})
    metrics = folder_of(values["output"]).models.current().metrics
    assert (metrics["accuracy"], metrics["f1"]) == (1, 1)
    tagged(values, tmp_path, [learned.split(), shorter.split()])
    assert printed("evaluate", values["output"])[0]["f1"] == 0.5


@pytest.mark.parametrize(
    ("known", "unknown"),
    [("B-x I-x O", "Z-x"), ("B-x O", "W-x"), ("B-x I-x O", "IN-y"), ("B-x I-x", "I"), ("B I O", "X")],
)
def test_an_unknown_prefix_is_refused_with_its_line(make, tmp_path, known, unknown):
    with pytest.raises(InputError, match=f"tags.jsonl:2: this sentence has the tag '{unknown}'"):
        fit(tagged(make("tagging"), tmp_path, [known.split(), ["O", unknown]]))


def test_validate_finds_an_unknown_prefix(make, tmp_path):
    file = write_experiment(tmp_path, tagged(make("tagging"), tmp_path, [["B-x", "I-x", "Z-x"]]))
    assert "the tag 'Z-x'" in podtrain("validate", file, "--data", code=2).stderr


@pytest.mark.parametrize("tags", ["-LRB- NN-TL NN VBD -RRB-", "B E N V A", "M NN VV", "S L M"])
def test_part_of_speech_tags_stay_legal_and_mark_no_entities(make, tmp_path, tags):
    values = tagged(make("tagging"), tmp_path, [tags.split()])
    fit(values, {"train.epochs": 3})
    assert folder_of(values["output"]).models.current().metrics.keys() == {"loss", "accuracy"}
