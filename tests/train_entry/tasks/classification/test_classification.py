import csv
from pathlib import Path

import pytest
import sklearn.metrics
import transformers

from tests.support.models.tiny import ARCHITECTURES
from tests.support.training import fit, folder_of, history
from train_entry import InputError


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_scores_equal_those_of_the_exported_model_in_a_pipeline(make, architecture, messages):
    values = make(architecture=architecture, val=20)
    val = Path(values["data"]["val"])
    val.write_text(val.read_text() + "a red fish,fish,0,0\n")
    fit(values, {"validation.batch_size": 6})
    assert "not seen in training" in messages.text and "'fish' (1x)" in messages.text

    rows = list(csv.DictReader(val.read_text().splitlines()))
    pipeline = transformers.pipeline("text-classification", f"{values['output']}/model")
    gold, chosen = [row["label"] for row in rows], [pipeline(row["text"])[0]["label"] for row in rows]
    metrics = folder_of(values["output"]).models.current().metrics
    assert metrics["accuracy"] == pytest.approx(sklearn.metrics.accuracy_score(gold, chosen))
    assert metrics["f1"] == pytest.approx(sklearn.metrics.f1_score(gold, chosen, average="macro"))


def test_pairs_are_cut_to_max_length_and_counted(make, tiny, messages):
    values = make()
    fit(values, {"data.text_pair": "label", "data.max_length": 10, "train.epochs": 1})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    rows = csv.DictReader(Path(values["data"]["train"]).read_text().splitlines())
    lengths = [len(tokenizer(row["text"], row["label"])["input_ids"]) for row in rows]
    assert sum(row["tokens"] for row in history(values["output"], "train")) == sum(min(n, 10) for n in lengths)
    assert f"{sum(n > 10 for n in lengths)} of 22 texts are over 10 tokens" in messages.text


def test_a_model_from_scratch_takes_its_vocabulary_from_the_tokenizer(make, tiny):
    config = {"model_type": "roberta", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    values = make() | {"model": {"tokenizer": str(tiny()), "config": config, "dropout": 0.25}}
    fit(values)
    saved = transformers.AutoConfig.from_pretrained(f"{values['output']}/model")
    assert (saved.vocab_size, saved.pad_token_id) == (len(transformers.AutoTokenizer.from_pretrained(tiny())), 0)
    assert saved.hidden_dropout_prob == saved.attention_probs_dropout_prob == 0.25


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.config.hiden_size": 8}, "Did you mean 'hidden_size'"),
        ({"model.config.hidden_size": 8}, "no weights of the right shape"),
        ({"data.max_length": 500}, "more than the model's 128 positions"),
        ({"model.class": "no.such.Model"}, "model.class: cannot import"),
        ({"model.config.num_labels": 1}, r"num_labels: it is 1, and the task has 3 labels.*task: regression"),
        ({"model.config.num_labels": 1, "model.criterion": "torch.nn:MSELoss"}, r"compares numbers.*task: regression"),
        ({"model.criterion": "torch.nn:BCEWithLogitsLoss"}, r"model.criterion: .*compares numbers"),
        ({"model.config.problem_type": "regression"}, r"model.config.problem_type: .*task: regression"),
        ({"model.config.problem_type": "multi_label_classification"}, r"problem_type: .*data.multi_label"),
        ({"train.device": "cuda:63"}, "train.device: cuda:63 is needed"),
    ],
)
def test_keys_that_do_not_fit_the_model(make, overrides, message):
    with pytest.raises(InputError, match=message):
        fit(make(), overrides)
