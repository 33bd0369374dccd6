"""Training on `data.sources`, and the scores of each source."""

import json
import re
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest

from launcher.actions.checking.previewing import describe_data, describe_row
from tests.support.cases import write_chats
from tests.support.inference import printed
from tests.support.training import drawn_batches, encoded, folder_of, history
from train_entry import Draw, InputError, Trainer, load_experiment
from train_entry.commands.inference import score_runs
from train_entry.data.token_files.pairs import TokenNotes, TokenWriter
from train_entry.storage import Location
from train_entry.tasks.registry import spec_of

long = pytest.mark.long


def mixed(make, task):
    """Makes two sources of a case's files. The second trains on the validation file, and holds some of it out."""
    values = make(task)
    data = values["data"]
    train, val = data.pop("train"), data.pop("val")
    data["sources"] = {"one": {"train": train, "val": val}, "zwei ü": {"train": val, "val": train, "weight": 3}}
    values["train"], values["schedule"] = {"max_steps": 2, "batch_size": 8}, {}
    return values


OTHER_TASKS = ["probe", "classification", "regression", "multi_label", "multi_label_probe", "tagging", "distillation"]
OTHER_TASKS += ["causal_lm", "seq2seq", "text_to_pose"]


@pytest.mark.parametrize("task", ["masked_lm", *(pytest.param(name, marks=long) for name in OTHER_TASKS)])
def test_a_sources_scores_are_those_of_its_file_alone(make, task):
    values = mixed(make, task)
    Trainer(values).fit()
    (logged,), (together,) = history(values["output"], "val"), printed("evaluate", values["output"])
    assert together == pytest.approx({name: logged[name] for name in logged.keys() - {"step", "split"}}, rel=1e-4)
    for name, source in values["data"]["sources"].items():
        (alone,) = printed("evaluate", values["output"], source["val"])
        assert {metric: together[f"{metric}/{name}"] for metric in alone} == alone
        assert printed("evaluate", values["output"], data_source=name) == [alone]
    assert (
        min(together["loss/one"], together["loss/zwei ü"])
        < together["loss"]
        < max(together["loss/one"], together["loss/zwei ü"])
    )


def test_a_sources_metric_chooses_the_best_model_and_each_example_runs_once(make):
    values = mixed(make, "classification") | {"validation": {"metric": "accuracy/zwei ü", "every_steps": 1}}
    values["train"]["max_steps"], values["validation"]["on_train"] = 4, True
    trainer, seen = Trainer(values), []
    trainer.fit()
    rows, best = history(values["output"], "val"), folder_of(values["output"]).status().best
    assert (best.metric, best.value) == ("accuracy/zwei ü", max(row["accuracy/zwei ü"] for row in rows))
    # One source's training file is the other's validation file.
    assert rows[-1]["train_loss/one"] == pytest.approx(rows[-1]["loss/zwei ü"], rel=1e-5)
    assert rows[-1]["loss"] == pytest.approx((7 * rows[-1]["loss/one"] + 22 * rows[-1]["loss/zwei ü"]) / 29)

    forward = trainer.task.forward
    trainer.task.forward = lambda model, batch: seen.append(len(batch.labels)) or forward(model, batch)
    trainer.evaluate()
    assert sum(seen) == 29

    predicted = printed("predict", values["output"], split="val")
    assert len(predicted) == 29
    assert np.mean([row["prediction"] == row["label"] for row in predicted[7:]]) == pytest.approx(best.value)


@long
def test_a_comparison_resamples_each_source(make):
    values = mixed(make, "classification")
    Trainer(values).fit()
    (result,) = score_runs([folder_of(values["output"])], "val", ["loss/one", "loss"], {})
    assert result["scores"]["loss/one"] == pytest.approx(history(values["output"], "val")[0]["loss/one"], rel=1e-5)
    for metric, samples in result["samples"].items():
        assert min(samples) < result["scores"][metric] < max(samples)
        assert np.mean(samples) == pytest.approx(result["scores"][metric], rel=0.01)


def answered(completions, topic, **_):
    return [None if each is None else float(each == "maths") for each in topic]


def test_chats_prompts_and_documents_mix_by_their_examples_with_scorers_by_source(make, tmp_path):
    """A long document gives several examples, and a prompt that fills the limit gives none."""
    rows = [
        {"q": "red " * count, "a": "blue", "topic": topic} for count, topic in ((1, "maths"), (90, "art"), (2, "art"))
    ]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "book.txt").write_text("green " * 150 + "\n")
    pairs, chats = str(tmp_path / "pairs.jsonl"), write_chats(tmp_path / "chats.jsonl", 6, 1)
    sources = {
        "book": {"train": str(tmp_path / "book.txt"), "val": str(tmp_path / "book.txt"), "weight": 1},
        "pairs": {"train": pairs, "val": pairs, "prompt": "q", "completion": "a", "weight": 3},
        "talk": {"train": chats, "weight": 4},
        "unseen": {"val": chats, "weight": 0},
    }
    values = make("causal_lm") | {"data": {"sources": sources, "max_length": 64}, "schedule": {}}
    values["train"] = {"max_steps": 2, "batch_size": 8}
    values["validation"] = {
        "scorers": {"maths": f"{__name__}:answered"},
        "metric": "maths/pairs",
    }
    with drawn_batches() as batches:
        trainer = Trainer(values)
        metrics = trainer.fit().metrics

    data, tokenizer = encoded(trainer, "train"), trainer.task.tokenizer
    texts = [tokenizer.decode(data.take(np.array([index]))[0].ids) for index in batches[0]]
    patterns = {"book": "(green ){20}", "pairs": r"user\s(red )+\S+\s\S+assistant\sblue"}
    kinds = [next((name for name in patterns if re.search(patterns[name], text)), "talk") for text in texts]
    assert Counter(kinds) == {"book": 1, "pairs": 3, "talk": 4}, texts
    assert metrics["maths/pairs"] == metrics["maths"] == pytest.approx(1 / 3) and np.isnan(metrics["maths/unseen"])
    assert {name for name in metrics if name.startswith("loss/")} == {"loss/book", "loss/pairs", "loss/unseen"}

    splits, _ = describe_data(trainer.experiment)
    found = {name: facts["mixture"] for name, facts in splits["train"]["sources"].items()}
    assert [(each["examples"], each["share"]) for each in found.values()] == [(3, 1 / 8), (2, 3 / 8), (6, 4 / 8)]
    assert found["pairs"]["repeats"] == found["pairs"]["repeats_per_epoch"] == 11 * (3 / 8) / 2
    assert splits["val"]["sources"]["unseen"]["also_in_train"] == 6
    row = describe_row(trainer.experiment, "val/pairs:3")
    assert (row["source"], row["split"], row["fields"]["prompt"]) == ("pairs", "val", "red red ")


def labelled(path, labels, names=None):
    table = datasets.Dataset.from_dict({"text": ["red"] * len(labels), "label": labels})
    (table.cast_column("label", datasets.ClassLabel(names=names)) if names else table).to_parquet(path)
    return {"train": str(path)}


def test_labels_are_joined_by_name_however_each_source_numbers_them(make, tmp_path):
    sources = {
        "a": labelled(tmp_path / "a.parquet", [0, 0, 1], ["dog", "cat"]),
        "b": labelled(tmp_path / "b.parquet", [0, 1, 1]) | {"label_names": ["cat", "bird"]},
        "c": labelled(tmp_path / "c.parquet", ["fish", "dog"]),
    }
    values = make("classification") | {"data": {"sources": sources}, "schedule": {}}
    with Trainer(values) as trainer:
        names, ids = (
            trainer.task.objective.labels.names,
            trainer.task.batch(encoded(trainer, "train"), Draw(np.arange(8))).labels,
        )
    assert names == ["bird", "cat", "dog", "fish"]
    assert [names[each] for each in ids] == ["dog", "dog", "cat", "cat", "bird", "bird", "fish", "dog"]

    del sources["b"]["label_names"]
    with pytest.raises(InputError, match=r"data.sources.b: its labels are numbers \(0, 1\), and those of a are names"):
        spec_of(load_experiment(values)).splits()


@long
def test_each_source_has_its_own_prefix(make):
    values = mixed(make, "seq2seq")
    values["data"]["prefix"], values["data"]["sources"]["one"]["prefix"] = "red ", "blue "
    with Trainer(values) as trainer:
        ids = encoded(trainer, "train").table["ids"]
    assert [trainer.task.tokenizer.decode(each).split()[0] for each in ids] == ["blue"] * 22 + ["red"] * 7


def test_a_source_cannot_be_named_like_a_type_of_entity(make):
    values = mixed(make, "tagging")
    values["data"]["sources"]["place"] = values["data"]["sources"].pop("one")
    with pytest.raises(InputError, match=r"data.sources.place: f1/place is the score of that type"):
        spec_of(load_experiment(values)).splits()


def test_token_files_are_refused(make, tmp_path):
    writer = TokenWriter(tmp_path, 10)
    writer.add(np.arange(4), np.array([4]))
    writer.commit(Location(str(tmp_path / "tokens")), TokenNotes(vocabulary="", documents=1, sequences=1, tokens=4))
    values = make("masked_lm") | {"data": {"sources": {"web": {"train": str(tmp_path / "tokens")}}}}
    with pytest.raises(InputError, match=r"data.sources.web: token files cannot be mixed"):
        spec_of(load_experiment(values)).splits()


@long
def test_a_row_that_cannot_be_tokenized_names_its_source(make):
    values = mixed(make, "causal_lm")
    values["model"]["chat_template"] = str(template := Path(values["output"]).with_name("refusing.jinja"))
    template.write_text(
        "{% for m in messages %}{% if m.content == 'not' %}{{ raise_exception('no') }}{% endif %}"
        "{{ m.content }}</s>{% endfor %}"
    )
    with pytest.raises(InputError, match=r"^data.sources.one: .*train.jsonl:1: "):
        Trainer(values)


@long
def test_a_row_that_repeats_within_an_epoch_gets_other_masks(make):
    with Trainer(mixed(make, "masked_lm")) as trainer:
        data, rows = trainer._loop.loader._data, np.arange(8)
        first, second = (trainer.task.batch(data, Draw(rows, 0, step)).positions.tolist() for step in (0, 1))
    assert first != second
