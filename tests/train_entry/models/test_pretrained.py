"""What a run takes over from a trained model: its head, its limit on length, and nothing else in silence."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.cases import case
from tests.support.inference import printed
from tests.support.models.architectures import save_model
from tests.support.processes import write_experiment
from tests.support.training import fit, history, weights_of
from train_entry import Draw, InputError, Trainer, load_experiment
from train_entry.tasks.base import encode_split

TEXT = "the red dog runs in paris"


def classifier(folder, name, labels):
    """With biases that differ, so that their order shows."""
    save_model(folder, name, "ForSequenceClassification", id2label=dict(enumerate(labels)))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.detach().normal_()
    model.save_pretrained(folder)
    return model


def logits_by_label(model, folder):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    logits = model.eval()(**inputs).logits[0].tolist()
    return {label.lower(): logits[index] for index, label in model.config.id2label.items()}


@pytest.mark.parametrize("labels", [["dog", "bird", "cat"], ["CAT", "DOG", "BIRD"]])
@pytest.mark.parametrize("name", ["bert", "roberta", "llama", "xlnet"])
def test_the_same_labels_keep_their_head_in_any_order(tmp_path, name, labels, messages):
    stock = classifier(tmp_path / "tuned", name, labels)
    with Trainer(load_experiment(case("classification", tmp_path, tmp_path / "tuned"))) as trainer:
        found = logits_by_label(trainer.model, tmp_path / "tuned")
    assert list(found) == ["bird", "cat", "dog"]
    assert found == pytest.approx(logits_by_label(stock, tmp_path / "tuned"), abs=1e-5)
    assert "new head" not in messages.text


def test_the_same_tags_keep_their_head(tmp_path):
    tags = dict(enumerate(["O", "B-place", "B-person", "I-person"]))
    folder = save_model(tmp_path / "tuned", "bert", "ForTokenClassification", id2label=tags)
    stored = transformers.AutoModelForTokenClassification.from_pretrained(folder).classifier.weight
    with Trainer(load_experiment(case("tagging", tmp_path, folder))) as trainer:
        rows = [trainer.model.config.label2id[tag] for tag in tags.values()]
        assert trainer.model.classifier.weight[rows].equal(stored)


@pytest.mark.parametrize("labels", [["red", "green", "blue"], ["cat", "dog"]])
@pytest.mark.parametrize(("name", "head"), [("bert", "classifier"), ("llama", "score"), ("xlnet", "logits_proj")])
def test_other_labels_get_a_new_head_and_are_told(tmp_path, name, head, labels, messages):
    stored = weights_of(classifier(tmp_path / "tuned", name, labels))
    with Trainer(load_experiment(case("classification", tmp_path, tmp_path / "tuned"))) as trainer:
        weights = weights_of(trainer.model)
    assert {key.split(".")[0] for key in weights if not np.array_equal(weights[key], stored[key])} == {head}
    assert f"other labels ({', '.join(labels)}), so this run has a new head for bird, cat, dog" in messages.text


def test_a_rerankers_head_is_not_replaced_in_silence_and_the_task_that_is_named_keeps_it(tmp_path, messages):
    stock = classifier(tmp_path / "ranker", "bert", ["LABEL_0"])
    Trainer(load_experiment(case("classification", tmp_path, tmp_path / "ranker"))).close()
    (warning,) = (record.message for record in messages.records if record.levelname == "WARNING")
    assert "gives one score" in warning and "To keep the head, use task: regression" in warning

    keys = {"data.targets": "size", "output": tmp_path / "kept"}
    with Trainer(load_experiment(case("regression", tmp_path, tmp_path / "ranker"), keys)) as trainer:
        found = logits_by_label(trainer.model, tmp_path / "ranker")
    assert found == pytest.approx({"size": logits_by_label(stock, tmp_path / "ranker")["label_0"]}, abs=1e-5)


@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_a_head_without_label_names_is_not_replaced_in_silence(tmp_path, task, messages):
    classifier(tmp_path / "tuned", "roberta", ["LABEL_0", "LABEL_1"])
    Trainer(load_experiment(case(task, tmp_path, tmp_path / "tuned"))).close()
    assert "other labels (LABEL_0, LABEL_1), so this run has a new head" in messages.text


def test_a_model_that_gives_one_number_is_no_classifier(make, tmp_path):
    save_model(tmp_path / "ranker", "bert", "ForSequenceClassification", id2label={0: "cat"})
    with pytest.raises(InputError, match="gives one number"):
        printed("evaluate", write_experiment(tmp_path, make()), model=tmp_path / "ranker")


def test_a_model_with_code_of_its_own_is_refused_without_a_question(tmp_path, capsys):
    folder = save_model(tmp_path / "model", "bert")
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "custom", "auto_map": classes}))
    for task in ("classification", "probe"):
        with pytest.raises(InputError, match=r"needs code that comes with the model.*model\.class"):
            fit(case(task, tmp_path, folder))
    assert "[y/N]" not in capsys.readouterr().out
    assert "classifier.weight" in fit(
        case("classification", tmp_path, folder), {"model.class": "BertForSequenceClassification"}
    )


def test_a_probe_refuses_a_language_model_whose_weights_are_missing(tmp_path):
    folder = save_model(tmp_path / "model", "bert")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(InputError, match=r"has no weights for encoder\.layer\.2"):
        fit(case("probe", tmp_path, folder))


@pytest.mark.parametrize(("name", "is_decoder"), [("gpt2", True), ("llama", True), ("bert", False)])
def test_cls_pooling_on_a_decoder_is_warned_of_even_from_the_cache(tmp_path, name, is_decoder, messages):
    values = case("probe", tmp_path, save_model(tmp_path / "model", name))
    for output in ("first", "second"):
        messages.clear()
        overrides = {"model.pooling": "cls", "output": tmp_path / output, "data.cache": tmp_path / "cache"}
        Trainer(load_experiment(values, overrides)).close()
        assert messages.text.count("Set model.pooling to last or mean") == is_decoder
    assert "Embedding" not in messages.text


@pytest.fixture
def short_run(make, tmp_path):
    """A run that cut its texts at 8 tokens, of the 128 that its model takes."""
    fit(make("masked_lm"), {"data.max_length": 8, "train.epochs": 1, "output": tmp_path / "short"})
    return tmp_path / "short"


@pytest.mark.parametrize("key", ["train.init_from", "model.pretrained"])
def test_an_earlier_runs_max_length_is_not_inherited(make, tiny, short_run, key):
    values = make()
    fit(values, {key: short_run, "train.epochs": 1})
    texts = [line.split(",")[0] for line in Path(values["data"]["train"]).read_text().splitlines()[1:]]
    lengths = list(map(len, transformers.AutoTokenizer.from_pretrained(tiny())(texts).input_ids))
    assert max(lengths) > 8 and sum(row["tokens"] for row in history(values["output"], "train")) == sum(lengths)
    assert transformers.AutoTokenizer.from_pretrained(f"{values['output']}/model").model_max_length == 128


def test_a_probe_of_an_earlier_run_embeds_whole_texts(make, short_run):
    with Trainer(load_experiment(make("probe"), {"model.language_model": short_run})) as trainer:
        task = trainer.task
        found = task.batch(encode_split(task, [task.example_of(TEXT * 3, 1)], False), Draw(np.arange(1))).inputs[0]
    inputs = transformers.AutoTokenizer.from_pretrained(short_run / "model")(TEXT * 3, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(short_run / "model")(**inputs).last_hidden_state[0].mean(0)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
