"""Each architecture trains, and its export gives the stock model's logits. That model is run one text at a time."""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.numpy import load_file

from tests.support.cases import case, sentences
from tests.support.inference import printed
from tests.support.models.architectures import ARCHITECTURES, save_model
from tests.support.shared import CHECKOUT
from tests.support.training import fit, teacher_logits, weights_of
from train_entry import InputError, Trainer, load_experiment
from train_entry.config.section import DataPath
from train_entry.tasks.base import Draw, encode_split

MASKED_LMS = [name for name in ARCHITECTURES if name not in ("gpt2", "llama", "qwen2", "xlnet")]
SHORT = {"train.epochs": None, "train.max_steps": 2, "schedule.warmup_steps": 0, "data.val": None}
TEXTS = ["cat", "the red dog runs in paris", "xyzzy sings", "ada sleeps on a very good green bird not in london", "dog"]
# CI runs these for every task that they support, and the other architectures for classification.
ALWAYS = {"albert", "deberta-v2", "electra", "gpt2", "llama", "longformer", "modernbert", "mpnet", "xlnet"}


def mostly_long(names):
    return [name if name in ALWAYS else pytest.param(name, marks=pytest.mark.long) for name in names]


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    root = tmp_path_factory.mktemp("architectures")
    return lambda name: root / name if (root / name).exists() else save_model(root / name, name)


def trained(values, head, overrides=None):
    """Trains for two steps. Returns the task with its export loaded, and the stock model and tokenizer of that."""
    trainer = Trainer(load_experiment(values, SHORT | (overrides or {})))
    before = weights_of(trainer.model.base_model)
    trainer.fit()
    after = weights_of(trainer.model.base_model)
    assert all(np.isfinite(weights).all() for weights in after.values())
    assert np.mean([np.abs(after[name] - before[name]).max() > 1e-3 for name in after]) > 0.5
    folder = Path(values["output"], "model")
    stock = getattr(transformers, f"AutoModel{head}").from_pretrained(folder)
    return trainer.task, trainer.task.load(folder).eval(), stock, transformers.AutoTokenizer.from_pretrained(folder)


def one_batch(task, path):
    examples = task.read(DataPath(str(path)), labelled=False)
    data = encode_split(task, examples, training=False)
    return task.batch(data, Draw(np.arange(len(data))))


def assert_predicts(labels, probabilities, stock, logits):
    assert labels == [stock.config.id2label[index] for index in logits.argmax(-1).tolist()]
    assert probabilities == pytest.approx(logits.softmax(-1).amax(-1).tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_classification(tmp_path, pretrained, name):
    values = case("classification", tmp_path, pretrained(name))
    task, model, stock, tokenizer = trained(values, "ForSequenceClassification")
    (tmp_path / "new.csv").write_text("\n".join(["text", *TEXTS]))
    with torch.no_grad():
        expected = torch.cat([stock(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
        found = task.forward(model, one_batch(task, tmp_path / "new.csv"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    rows = printed("predict", values["output"], tmp_path / "new.csv")
    assert_predicts([row["prediction"] for row in rows], [row["probability"] for row in rows], stock, expected)


@pytest.mark.parametrize("name", mostly_long(ARCHITECTURES))
def test_tagging_with_a_layer_dropped(tmp_path, pretrained, name):
    values = case("tagging", tmp_path, pretrained(name))
    overrides = {"model.pooling": "first", "model.layer": 1, "data.max_length": None}
    task, model, stock, tokenizer = trained(values, "ForTokenClassification", overrides)
    assert stock.config.num_hidden_layers == 1
    (tmp_path / "new.jsonl").write_text("".join(json.dumps({"tokens": text.split()}) + "\n" for text in TEXTS))
    parts = []
    with torch.no_grad():
        for text in TEXTS:
            inputs = tokenizer(text, return_tensors="pt")
            firsts = [inputs.word_ids().index(word) for word in range(len(text.split()))]
            parts.append(stock(**inputs).logits[0, firsts])
        found = task.forward(model, one_batch(task, tmp_path / "new.jsonl"))
    torch.testing.assert_close(found, torch.cat(parts), atol=1e-4, rtol=1e-4)
    for row, expected in zip(printed("predict", values["output"], tmp_path / "new.jsonl"), parts, strict=True):
        assert_predicts(row["prediction"], row["probability"], stock, expected)


@pytest.mark.parametrize("name", ["deberta-v2", "longformer", "modernbert"])
def test_a_model_that_cannot_run_without_layers_refuses_layer_0(tmp_path, pretrained, name):
    with pytest.raises(InputError, match=r"model\.layer: .*Use 1 or more"):
        fit(case("tagging", tmp_path, pretrained(name)), {"model.layer": 0})


def test_no_weight_of_a_new_head_is_uninitialised_memory(tmp_path, pretrained):
    values = case("masked_lm", tmp_path, pretrained("longformer"))
    torch.use_deterministic_algorithms(True)  # which fills such memory with NaN
    try:
        with Trainer(load_experiment(values, SHORT)) as trainer:
            assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", mostly_long(MASKED_LMS))
def test_masked_lm(tmp_path, pretrained, name):
    values = case("masked_lm", tmp_path, pretrained(name))
    task, model, stock, _ = trained(values, "ForMaskedLM", {"data.mask_probability": 0.5})
    (tmp_path / "new.txt").write_text("\n".join(TEXTS))
    batch = one_batch(task, tmp_path / "new.txt")
    with torch.no_grad():
        alone = [stock(input_ids=ids[None]).logits[0] for ids in batch.tokens.ids.split(batch.tokens.lengths.tolist())]
        expected = torch.cat(alone)[batch.positions].log_softmax(1).gather(1, batch.labels[:, None])[:, 0]
        assert len(expected) > 1
        torch.testing.assert_close(task.forward(model, batch).values, expected, atol=1e-4, rtol=1e-4)


def test_the_docs_list_these_architectures():
    page = (CHECKOUT / "docs/tasks.md").read_text()
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", page[page.index("### Architectures") :].split("\n#")[0], re.MULTILINE)
    documented = {name: "masked_lm" in tasks for names, tasks in rows for name in re.findall(r"`(.*?)`", names)}
    assert documented == {name: name in MASKED_LMS for name in ARCHITECTURES}


@pytest.mark.parametrize("name", ["deberta-v2", "eurobert", "llama", "modernbert", "nomic_bert"])
def test_a_config_from_scratch_is_constructed_from_the_overrides(tmp_path, pretrained, name):
    config = {key: value for key, value in ARCHITECTURES[name][1].items() if key != "num_key_value_heads"}
    values = case("classification", tmp_path, None)
    values["model"] = {"tokenizer": str(pretrained(name)), "config": {"model_type": name, **config}}
    found = {name: weights.shape for name, weights in fit(values, SHORT).items()}
    size = len(transformers.AutoTokenizer.from_pretrained(pretrained(name)))
    constructed = transformers.AutoConfig.for_model(name, vocab_size=size, pad_token_id=0, num_labels=3, **config)
    stock = transformers.AutoModelForSequenceClassification.from_config(constructed)
    assert found == {name: weights.shape for name, weights in weights_of(stock).items()}


@pytest.mark.parametrize(
    ("name", "stored", "overrides", "expected"),
    [
        ("nomic_bert", {}, {"num_attention_heads": 4}, {"head_dim": 4}),
        ("llama", {"head_dim": 6}, {"num_hidden_layers": 1}, {"head_dim": 6, "num_key_value_heads": 1}),
        ("longformer", {}, {"num_hidden_layers": 1}, {"attention_window": [4]}),
        ("deberta-v2", {}, {"num_hidden_layers": 1}, {"pos_att_type": ["p2c", "c2p"]}),
        (
            "modernbert",
            {"global_attn_every_n_layers": 2},
            {"global_attn_every_n_layers": 1},
            {"layer_types": ["full_attention"] * 2},
        ),
    ],
)
def test_a_pretrained_configs_derived_values_follow_and_its_own_stay(tmp_path, name, stored, overrides, expected):
    values = case("classification", tmp_path, save_model(tmp_path / "model", name, **stored))
    with Trainer(load_experiment(values, {"model.config": overrides})) as trainer:
        assert {key: getattr(trainer.model.config, key) for key in expected} == expected


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_decoder_without_a_padding_token_is_exported_so_that_a_pipeline_batches(tmp_path, pretrained, name):
    values = case("classification", tmp_path, None)
    values["model"] = {"tokenizer": str(pretrained(name)), "config": {"model_type": name, **ARCHITECTURES[name][1]}}
    fit(values, SHORT)
    (tmp_path / "new.csv").write_text("\n".join(["text", *TEXTS]))
    scores = transformers.pipeline("text-classification", f"{values['output']}/model")(TEXTS, batch_size=len(TEXTS))
    rows = printed("predict", values["output"], tmp_path / "new.csv")
    assert [row["probability"] for row in rows] == pytest.approx([each["score"] for each in scores], abs=1e-4)


def test_a_fine_tuned_decoder_without_a_padding_token_teaches(tmp_path, pretrained):
    labels = dict(enumerate(["cat", "dog", "bird"]))
    teacher = save_model(tmp_path / "teacher", "gpt2", "ForSequenceClassification", id2label=labels)
    values = case("classification", tmp_path, pretrained("bert")) | {"distill": {"teacher": str(teacher)}}
    with Trainer(load_experiment(values)) as trainer:
        examples = trainer.task.splits().train
        found = teacher_logits(trainer)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(teacher)
    tokenizer = transformers.AutoTokenizer.from_pretrained(teacher)
    expected = torch.cat([stock(**tokenizer(each.text, return_tensors="pt")).logits for each in examples])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_model_whose_only_tokenizer_file_is_sentencepieces_trains(tmp_path):
    """DeBERTa-v3 is published like that. transformers reads the file with two packages that it does not install."""
    required = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {"sentencepiece", "protobuf"} <= {each.partition(">=")[0] for each in required}
    folder = save_model(tmp_path / "model", "deberta-v2")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    special = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    options = {f"{name}_piece": piece for name, piece in special.items()}
    options |= {f"{name}_id": index for index, name in enumerate(special)}
    with (folder / "spm.model").open("wb") as file:
        texts = map(" ".join, sentences(200, 0))
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=texts, model_writer=file, vocab_size=40, num_threads=1, minloglevel=2, **options
        )
    values = case("classification", tmp_path, folder)
    fit(values, SHORT)
    assert "classifier.weight" in load_file(Path(values["output"], "model/model.safetensors"))
    expected = sentencepiece.SentencePieceProcessor(str(folder / "spm.model")).encode(TEXTS[1])
    assert transformers.AutoTokenizer.from_pretrained(f"{values['output']}/model")(TEXTS[1]).input_ids[1:-1] == expected
