"""Tagging texts that are not split into words, and filling masks."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cases import case
from tests.support.inference import printed
from tests.support.shared import shared_path
from train_entry import InputError, Trainer, load_experiment
from train_entry.data.tables.rows import Row
from train_entry.data.tagged.plain_texts import sentence_of_text
from train_entry.data.tagged.sentences import TaggedData
from train_entry.tasks.tagging.entities import with_spans


def sentence(text, **keys):
    return sentence_of_text(Row("a", 1, {}, {}), text, TaggedData(train="a", **keys))


@pytest.mark.parametrize(
    "words",
    [
        ["(", "Ada", "'s", " cat", ",", " don't", " e-mail", " ada@example.org", "!", ")"],
        ["The", " U.S.", " paid", " $", "1,000.50", "...", " #tag", " @ada", " https://example.org/a?b=c", "."],
        ["北", "京", "ok", "。", " हिन्दी", " e\u0301te\u0301", " 👩\u200d👩\u200d👧"],
    ],
)
def test_words_are_parted_from_punctuation(words):
    assert sentence("".join(words)).words == [word.strip() for word in words]


def test_a_pattern_of_ones_own_finds_the_words():
    assert sentence("a.b c,", word_pattern=r"\S+").words == ["a.b", "c,"]


@given(st.text(st.sampled_from("ab.'-@ \t\n1,北\u0301\u200bs")))
def test_the_words_hold_all_the_text_and_the_offsets_find_them(text):
    found = sentence(text)
    assert "".join("".join(found.words).split()) == "".join(text.split())
    tags = {"prediction": ["B-x"] * len(found.words), "probability": [1.0] * len(found.words)}
    spans = with_spans(found, tags, has_entities=True)
    assert [text[each["start"] : each["end"]] for each in spans["entities"]] == found.words


@pytest.fixture(scope="module")
def tagger(tmp_path_factory, tiny):
    values = case("tagging", tmp_path_factory.mktemp("tagger"), tiny())
    trainer = Trainer(load_experiment(values, {"train.epochs": 15, "validation.every_steps": 45}))
    trainer.fit()
    return trainer


def test_entities_have_their_offsets_in_a_text_of_any_length(tagger, monkeypatch):
    text = "  ada alan\tparis xyzzy the cat sleeps on red \n" * 40
    (whole,) = tagger.predict([text])
    assert {(each["type"], each["text"]) for each in whole["entities"]} == {("person", "ada alan"), ("place", "paris")}
    assert len(whole["entities"]) == 80 and whole["entities"][-1]["start"] == text.rindex("paris")
    monkeypatch.setattr("train_entry.tasks.tagging.task._MOST_TOKENS_AT_ONCE", 40)
    assert tagger.predict([text, "", "ada"])[0]["probability"] == pytest.approx(whole["probability"], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", " ada alan, paris\nthe cat\n"),
        ("a.csv", 'id,Text\n1," ada alan, paris"\n2,the cat\n'),
        ("a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in (" ada alan, paris", "the cat"))),
    ],
)
def test_texts_come_from_lines_or_from_a_column(tagger, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    first, second = printed("predict", tagger.experiment.output, tmp_path / name)
    assert (first["tokens"], second["offsets"]) == (["ada", "alan", ",", "paris"], [[0, 3], [4, 7]])
    assert (first["entities"][0]["start"], first["entities"][0]["end"]) == (1, 9)


def test_the_shared_sentences_keep_every_word(tagger):
    rows = tagger.predict(shared_path("inputs/raw-sentences/new.txt"))
    assert [row["tokens"] for row in rows] == [["Mira", "visited", "Norwick"], ["Oskar", "mended", "nets"]]


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_masks_are_filled_as_a_pipeline_fills_them(make, tmp_path, architecture, messages):
    values = make("masked_lm", architecture)
    trainer = Trainer(load_experiment(values, {"data.max_length": 32, "train.epochs": 1, "schedule": None}))
    trainer.fit()
    texts = ["the [MASK] sleeps", "", "<mask> cat [MASK]", "red " * 100 + "a [MASK] dog " + "on " * 100 + "[MASK]"]
    (tmp_path / "new.txt").write_text("\n".join(texts))
    rows = printed("predict", values["output"], tmp_path / "new.txt")
    assert [row["text"] for row in rows] == texts and [len(row["masks"]) for row in rows] == [1, 0, 2, 2]
    assert rows[0]["prediction"] == f"the {rows[0]['masks'][0][0]['token']} sleeps"
    assert "1 of 4 texts have no mask" in messages.text

    pipeline = transformers.pipeline("fill-mask", f"{values['output']}/model", device="cpu")
    mask = pipeline.tokenizer.mask_token
    for ours, theirs in zip(
        [*rows[0]["masks"], *rows[2]["masks"]],
        [pipeline(f"the {mask} sleeps"), *pipeline(f"{mask} cat {mask}")],
        strict=True,
    ):
        assert [each["token"] for each in ours] == [each["token_str"].strip() for each in theirs]
        assert [each["probability"] for each in ours] == pytest.approx([each["score"] for each in theirs], abs=1e-5)
    assert trainer.predict(texts[:1])[0]["prediction"] == rows[0]["prediction"]
    with pytest.raises(InputError, match="No text has a mask"):
        trainer.predict(["the cat"])
