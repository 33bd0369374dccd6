"""`Trainer.evaluate` and `Trainer.predict` give the same results for a file and for what a program holds."""

import math

import datasets
import numpy as np
import pandas
import pytest

from train_entry import InputError, Trainer, load_experiment
from train_entry.commands.preprocess import Request, preprocess
from train_entry.training.evaluation import scoring


def started(values, overrides=None):
    trainer = Trainer(load_experiment(values, overrides))
    trainer.close()
    return trainer


@pytest.mark.parametrize("task", ["classification", "probe"])
def test_tables_and_texts(make, task):
    values = make(task)
    trainer, frame = started(values), pandas.read_csv(values["data"]["val"])
    scores, predictions = trainer.evaluate("val"), trainer.predict("val")
    for table in (frame, datasets.Dataset.from_pandas(frame), frame.to_dict("records")):
        assert trainer.evaluate(table) == scores and trainer.predict(table) == predictions
    assert trainer.predict(list(frame["text"])) == trainer.predict(iter(frame["text"])) == predictions
    assert trainer.predict([]) == []
    with pytest.raises(InputError, match="need examples with labels"):
        trainer.evaluate(["a cat"])


def test_an_encoder_predicts_in_batches_of_even_tokens_unless_their_size_is_given(make, monkeypatch):
    monkeypatch.setattr(scoring, "_CPU_PREDICTED_TOKENS", 120)
    values, texts = make(), ["a cat"] * 49 + ["a dog and a cat"] * 20

    def predicted(overrides):
        trainer, batches = started(values, overrides), []
        predictions = trainer.task.predictions
        trainer.task.predictions = lambda model, batch: (
            batches.append(batch.inputs.lengths) or predictions(model, batch)
        )
        return [each["probability"] for each in trainer.predict(texts)], batches

    (probabilities, batches), (expected, given) = predicted({}), predicted({"validation.batch_size": 23})
    tokens = np.array([batch.sum() for batch in batches])
    assert len(batches) == math.ceil(tokens.sum() / 120) > 1
    assert abs(tokens - tokens.mean()).max() < np.concatenate(batches).max()
    assert list(map(len, given)) == [23] * 3 and probabilities == pytest.approx(expected, abs=1e-6)


def test_pairs_and_features(make):
    values = make()
    trainer, frame = started(values, {"data.text_pair": "label"}), pandas.read_csv(values["data"]["val"])
    assert trainer.predict(list(zip(frame["text"], frame["label"], strict=True))) == trainer.predict("val")
    with pytest.raises(InputError, match=r"Item 2 of the list is 'a', and must have a value for text, label"):
        trainer.predict([("a", "b"), "a"])
    keys = {"model.language_model": None, "data.text": None, "data.features": ["size", "reds"]}
    probe = started(make("probe"), keys | {"output": values["output"] + "-probe"})
    assert probe.predict(frame[["size", "reds"]].to_numpy()) == probe.predict("val")


@pytest.mark.parametrize("task", ["tagging", "text_to_pose"])
def test_sentences(make, task):
    trainer = started(make(task))
    texts = [" ".join(example.words) for example in trainer.task.splits().val]
    for of_text, of_words in zip(trainer.predict(texts), trainer.predict("val"), strict=True):
        assert of_words.items() <= of_text.items()  # a plain text also gets its words and their offsets


def test_the_sequences_of_token_files(make, tiny, tmp_path):
    values = make("masked_lm")
    preprocess(Request(inputs=[values["data"]["val"]], output=str(tmp_path / "t"), tokenizer=str(tiny())))
    trainer = started(values, {"data.val": tmp_path / "t"})
    assert trainer.evaluate(trainer.task.splits().val) == trainer.evaluate("val")
