import json

import numpy as np
import pytest
import torch
import transformers

from tests.support.models.tiny import ARCHITECTURES
from tests.support.processes import podtrain, write_experiment
from tests.support.shared import shared_path
from tests.support.training import fit, folder_of
from train_entry import InputError, Trainer, load_experiment
from train_entry.data.tagged.reader import read_sentences
from train_entry.data.tagged.sentences import Sentence, TaggedData
from train_entry.storage import Location
from train_entry.tasks.base import Draw
from train_entry.tasks.tagging.entities import entities, entity_counts, entity_scores


def test_the_scorer_gives_the_published_f1_of_a_wnut_submission():
    gold, chosen = (
        [sentence.tags for sentence in read_sentences(Location(str(shared_path(name))), TaggedData(train="x"), True)]
        for name in ("data/wnut17/emerging.test.annotated", "data/wnut17/submissions/spinningbytes.txt")
    )
    counts = entity_counts(gold, chosen)
    assert [counter.total() for counter in counts.values()] == [1079, 824, 388]
    scores = entity_scores(counts)
    assert round(100 * scores["f1"], 2) == 40.78 and "f1/creative-work" in scores


def test_entities_in_bio_and_bioes():
    assert entities(["I-a", "I-a", "B-a", "I-b", "O", "B-b"]) == {("a", 0, 2), ("a", 2, 3), ("b", 3, 4), ("b", 5, 6)}
    assert entities(["S-a", "B-a", "I-a", "E-a", "I-a", "S-a"]) == {("a", 0, 1), ("a", 1, 4), ("a", 4, 5), ("a", 5, 6)}


@pytest.mark.parametrize("pooling", ["first", "last", "mean", "attention"])
def test_pooling_is_over_the_states_of_a_words_pieces_and_survives_the_export(make, pooling):
    values = make("tagging")
    trainer = Trainer(load_experiment(values, {"model.pooling": pooling, "model.layer": 1, "data.val": None}))
    trainer.fit()
    task, model, words = trainer.task, trainer.model.eval(), ["xyz", "cat", "ab"]
    assert len(model.bert.encoder.layer) == 1

    inputs = task.tokenizer(words, is_split_into_words=True, return_tensors="pt")
    states, expected = model.bert(**inputs).last_hidden_state[0], []
    for index in range(3):
        own = states[[word == index for word in inputs.word_ids()]]
        attended = model.word_attention(own).softmax(0).T[0] @ own if pooling == "attention" else None
        expected.append(
            model.classifier({"first": own[0], "last": own[-1], "mean": own.mean(0)}.get(pooling, attended))
        )
    batch = task.batch(
        task.encode([Sentence(None, ["a"], None), Sentence(None, words, None)], False), Draw(np.arange(2))
    )
    for each in (model, task.load(folder_of(values["output"]).models.copy.path).eval()):
        torch.testing.assert_close(task.forward(each, batch)[1:], torch.stack(expected))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_word_gets_one_tag_in_long_sentences_and_without_pieces(make, architecture):
    trainer = Trainer(load_experiment(make("tagging", architecture)))
    trainer.close()
    sentences = [["ada", "\u200b", " ", "", "cat"], ["dog", "runs"] * 40, ["x" * 50, "cat"], ["dog", "runs"] * 3]
    examples = [Sentence(None, words, ["O"] * len(words)) for words in sentences]
    found = trainer.predict(examples)
    assert [(len(each["prediction"]), len(each["probability"])) for each in found] == [(5, 5), (80, 80), (2, 2), (6, 6)]
    tags = [tag for each in found for tag in each["prediction"]]
    assert trainer.evaluate(examples)["accuracy"] == tags.count("O") / 93


@pytest.mark.parametrize("architecture", ["bert", pytest.param("roberta", marks=pytest.mark.long)])
def test_the_export_in_a_pipeline_agrees_with_predict(make, tmp_path, architecture):
    values = make("tagging", architecture)
    fit(values, {"model.pooling": "first", "data.max_length": None})
    (tmp_path / "new.txt").write_text("ada\nruns\nin\nxyzzy\n")
    row = json.loads(podtrain("predict", values["output"], "--data", tmp_path / "new.txt").stdout)
    pipeline = transformers.pipeline("token-classification", f"{values['output']}/model", ignore_labels=[])
    word_ids = pipeline.tokenizer("ada runs in xyzzy").word_ids()
    firsts = [each for each in pipeline("ada runs in xyzzy") if word_ids[each["index"]] != word_ids[each["index"] - 1]]
    assert row["tokens"] == ["ada", "runs", "in", "xyzzy"]
    assert row["prediction"] == [each["entity"] for each in firsts]
    assert row["probability"] == pytest.approx([each["score"] for each in firsts], abs=1e-5)


def test_f1_needs_entity_tags(make, tmp_path):
    (tmp_path / "pos.conll").write_text("a\tDET\ncat\tNOUN\n")
    with pytest.raises(InputError, match="the tags are not BIO"):
        fit(make("tagging"), {"data.train": tmp_path / "pos.conll", "validation.metric": "f1"})


def test_f1_is_refused_at_the_start_if_the_teacher_names_numbers_with_other_tags(make, tmp_path):
    (tmp_path / "pos.conll").write_text("a\tDET\ncat\tNOUN\n")
    (tmp_path / "ids.conll").write_text("a\t0\ncat\t1\n")
    values = make("tagging") | {"train": {"max_steps": 1}, "schedule": {}}
    fit(values, dict.fromkeys(("data.train", "data.val"), tmp_path / "pos.conll"))
    student = {"output": tmp_path / "student", "distill.teacher": values["output"], "validation.metric": "f1"}
    with pytest.raises(InputError, match="the tags are not BIO"):
        Trainer(load_experiment(values, student | dict.fromkeys(("data.train", "data.val"), tmp_path / "ids.conll")))


def test_any_fine_tuned_tagger_is_scored_with_labels_by_index(make, tmp_path):
    values = make("tagging")
    fit(values)
    ids = transformers.AutoConfig.from_pretrained(f"{values['output']}/model").label2id
    sentences = read_sentences(Location(values["data"]["val"]), TaggedData(train="x"), True)
    rows = [{"tokens": each.words, "tags": [ids[tag] for tag in each.tags]} for each in sentences]
    (tmp_path / "ids.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    file = write_experiment(
        tmp_path, {"name": "x", "task": "tagging", "data": {"train": "ids.jsonl", "val": "ids.jsonl"}}
    )
    scores = json.loads(podtrain("evaluate", file, "--model", f"{values['output']}/model", "--json").stdout)
    assert scores == pytest.approx(folder_of(values["output"]).models.current().metrics)
