"""Training starts from the stock model, and its export is the trained model in plain transformers and peft.

That holds for every transformer task, with or without LoRA, added tokens, a tied head, sharding and `train.init_from`.
"""

import itertools
import json
import shutil
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

from tests.support.models.bases import edit_weights, give_own_head, vision_model, with_peft, with_transformers
from tests.support.models.language_models import byte_tokenizer, language_model
from tests.support.models.lora import downloaded, logits_of
from tests.support.processes import on_ranks
from tests.support.training import encoded, history, train
from train_entry import Draw, Trainer, load_experiment

TOKENS = ["zebra", "yak"]
PAIRS = [("the red cat", " zebra runs in paris"), ("a yak", " sleeps"), ("ada sings", " not very good yak dog")]
LABELS = ["cat", "dog", "fox"]
ENCODER_HEADS = {
    "classification": transformers.AutoModelForSequenceClassification,
    "regression": transformers.AutoModelForSequenceClassification,
    "tagging": transformers.AutoModelForTokenClassification,
    "masked_lm": transformers.AutoModelForMaskedLM,
}


class Case(NamedTuple):
    task: str
    architecture: str
    head: str
    """`tied` or `untied`; or `own`, for one that has its own weights although the config ties it."""
    weights: str
    tokens: str
    """`known` adds none. Those of `spare` fit in rows that the model has, and those of `grown` need new ones."""
    processes: str
    start: str


EVERY_WAY = [
    *(("causal_lm", "llama", head) for head in ("tied", "untied", "own")),
    *(("seq2seq", "t5", head) for head in ("tied", "own")),
    *(("masked_lm", "bert", head) for head in ("tied", "untied")),
    *((task, "bert", "untied") for task in ("classification", "regression", "tagging")),
]
FURTHER_MODELS = [
    *(("causal_lm", name, "tied") for name in ("gpt2", "gemma3_text")),
    ("causal_lm", "qwen3_5", "untied"),
    *(("seq2seq", "bart", head) for head in ("tied", "untied", "own")),
    ("masked_lm", "roberta", "tied"),
    ("classification", "roberta", "untied"),
]
WEIGHTS, STARTS = ("full", "lora"), ("pretrained", "init_from")
MATRIX = [
    Case(*model, *way)
    for models, *ways in [
        (EVERY_WAY, WEIGHTS, ("known", "grown"), ("one", "sharded"), STARTS),
        (EVERY_WAY[:7], ["lora"], ["spare"], ["one"], STARTS),
        (FURTHER_MODELS, WEIGHTS, ["grown"], ["one"], STARTS),
        (FURTHER_MODELS, ["lora"], ["grown"], ["sharded"], ["init_from"]),
    ]
    for model in models
    for way in itertools.product(*ways)
]
IN_CI = [
    Case("seq2seq", "t5", "own", "lora", "spare", "one", "pretrained"),
    Case("seq2seq", "t5", "own", "lora", "grown", "sharded", "init_from"),
    Case("masked_lm", "bert", "tied", "full", "grown", "one", "pretrained"),
]


def save_base(folder, case, encoder):
    """Saves a model that has the task's head, so that it has a loss before any training."""
    spare_rows = 3 * (case.tokens == "spare")
    if case.architecture == "qwen3_5":
        return vision_model(folder, spare_rows)
    if case.task in ENCODER_HEADS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(encoder(case.architecture))
        config = transformers.AutoConfig.from_pretrained(encoder(case.architecture), id2label=dict(enumerate(LABELS)))
        config.vocab_size, config.tie_word_embeddings = config.vocab_size + spare_rows, case.head == "tied"
        torch.manual_seed(0)
        model = ENCODER_HEADS[case.task].from_config(config)
    else:
        around = {"t5": "$A </s>", "bart": "<s> $A </s>"}.get(case.architecture, "<s> $A")
        tokenizer = byte_tokenizer(around, None)
        model = language_model(
            case.architecture, len(tokenizer) + spare_rows, tie_word_embeddings=case.head != "untied"
        )
    for name, weight in model.named_parameters():
        if name.endswith("bias"):  # as after pretraining
            weight.detach().normal_(std=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return give_own_head(folder) if case.head == "own" else folder


def with_mean_rows(base, folder):
    """Copies a model, with `TOKENS` in its tokenizer, and the mean of the other rows for each that it has none for."""
    shutil.copytree(base, folder)
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(base), json.loads((base / "config.json").read_text())
    tokenizer.add_tokens(TOKENS)
    tokenizer.save_pretrained(folder)
    text_config = config.get("text_config", config)
    size = text_config["vocab_size"]
    text_config["vocab_size"] = max(size, len(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))

    def grow(weights):
        for name, tensor in weights.items():
            if size in tensor.shape:
                axis = tensor.shape.index(size)
                row = tensor.mean(axis, keepdim=True)
                if name.endswith("bias") and config["tie_word_embeddings"]:  # as `resize_token_embeddings` has it
                    row.zero_()
                weights[name] = torch.cat([tensor, *[row] * (len(tokenizer) - size)], axis)

    edit_weights(folder, grow)
    return folder


def rows_for(task):
    texts = [source + target for source, target in PAIRS]
    return {
        "causal_lm": [{"prompt": source, "completion": target} for source, target in PAIRS],
        "seq2seq": [{"source": source, "target": target.strip()} for source, target in PAIRS],
        "masked_lm": [{"text": text} for text in texts],
        "classification": [{"text": text, "label": label} for text, label in zip(texts, LABELS, strict=True)],
        "regression": [{"text": text, "cat": len(text) / 10, "dog": 0.5, "fox": -1} for text in texts],
        "tagging": [{"tokens": text.split(), "tags": [LABELS[len(w) % 3] for w in text.split()]} for text in texts],
    }[task]


def experiment(folder, case, base):
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_for(case.task)))
    data = {"regression": {"targets": LABELS}, "masked_lm": {"mask_probability": 0.5}}.get(case.task, {})
    model = {"lora": {"rank": 2} if case.weights == "lora" else None, "dropout": 0.0}
    return {
        "name": "tiny",
        "task": case.task,
        "model": model | {"pretrained": str(base), "added_tokens": None if case.tokens == "known" else TOKENS},
        "data": data | {"train": str(folder / "train.jsonl")},
        "train": {"max_steps": 3, "batch_size": len(PAIRS)},
        "optimizer": {"lr": 0.02},
    }


def stock_loss(task, folder, masked):
    """Returns transformers' own loss on all the rows. Only the masks of `masked_lm` are taken from podtrain."""
    model, tokenizer = with_transformers(folder), transformers.AutoTokenizer.from_pretrained(folder)
    rows, total, count = rows_for(task), 0.0, 0
    for number, row in enumerate(rows):
        if task == "causal_lm":
            prompt = tokenizer(row["prompt"]).input_ids
            answer = [*tokenizer(row["completion"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
            ids, labels = prompt + answer, [-100] * len(prompt) + answer
        elif task == "seq2seq":
            ids, labels = tokenizer(row["source"]).input_ids, tokenizer(text_target=row["target"]).input_ids
        elif task == "masked_lm":
            ids, labels = masked[number]
        elif task == "tagging":
            encoding = tokenizer(row["tokens"], is_split_into_words=True)
            ids, labels = encoding.input_ids, [-100] * len(encoding.input_ids)
            for word, tag in enumerate(row["tags"]):
                labels[encoding.word_to_tokens(word).start] = LABELS.index(tag)
        else:
            ids = tokenizer(row["text"]).input_ids
            labels = LABELS.index(row["label"]) if "label" in row else [float(row[name]) for name in LABELS]
            model.config.problem_type = "single_label_classification" if "label" in row else "regression"
        targets = int((torch.tensor(labels) != -100).sum())
        total += targets * model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        count += targets
    return total / count


def train_each(values, variants):
    """Returns for each run the ids of a text, the trained model's logits for them, and the first step's masks."""
    results = []
    for overrides in variants:
        with Trainer(load_experiment(values, overrides)) as trainer:
            trainer.fit()
            task, masked = trainer.task, None
            assert bool(task.adaptations.sharding) == ("train.shard" in overrides)
            ids = task.tokenizer("the zebra sings in yak").input_ids
            with task.adaptations.weights_in_use():
                logits = logits_of(trainer.model, ids).numpy()
            if values["task"] == "masked_lm":
                batch = task.batch(encoded(trainer, "train"), Draw(np.arange(len(PAIRS)), 0))
                labels = torch.full_like(batch.tokens.ids, -100).index_put((batch.positions,), batch.labels)
                columns = (each.split(batch.tokens.lengths.tolist()) for each in (batch.tokens.ids, labels))
                masked = [(inputs.tolist(), wanted.tolist()) for inputs, wanted in zip(*columns, strict=True)]
            results.append((ids, logits, masked))
    return results


def check_exports(run, ids, logits):
    """Returns the folder of the run's plain model."""
    plain, models = run / "model", []
    if (plain / "adapter_config.json").exists():
        models = [with_peft(plain), with_peft(plain).merge_and_unload()]
        plain = downloaded(run, run.with_suffix(".merged"), merge=True)
    for model in [*models, with_transformers(plain)]:
        np.testing.assert_allclose(logits_of(model, ids), logits, atol=1e-4, rtol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(plain)("the zebra sings in yak").input_ids == ids
    return plain


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "error:.*adapter keys")
@pytest.mark.parametrize(
    "case", [pytest.param(case, id="-".join(case), marks=() if case in IN_CI else pytest.mark.long) for case in MATRIX]
)
def test_the_first_loss_is_the_stock_models_and_the_exports_give_the_trained_logits(tmp_path, tiny, case):
    base = save_base(tmp_path / "base", case, tiny)
    values, keys = experiment(tmp_path, case, base), {"train.shard": "all"} if case.processes == "sharded" else {}
    if case.start == "init_from":
        ((ids, logits, _),) = train_each(values, [{"output": tmp_path / "parent"}])
        stock = check_exports(tmp_path / "parent", ids, logits)
        keys |= {"train.init_from": tmp_path / "parent"}
    else:
        stock = base if case.tokens == "known" else with_mean_rows(base, tmp_path / "stock")

    still = keys | {"output": tmp_path / "still", "optimizer.lr": 1e-12, "train.max_steps": 1}
    variants = [still, keys | {"output": tmp_path / "moved"}]
    sharded = case.processes == "sharded"
    results = on_ranks(2, train_each, values, variants)[0] if sharded else train_each(values, variants)

    (ids, first_logits, masked), (_, last_logits, _) = results
    assert history(tmp_path / "still")[0]["loss"] == pytest.approx(stock_loss(case.task, stock, masked), rel=1e-4)
    tolerance = 1e-2 if (case.tokens, case.start) == ("grown", "pretrained") else 1e-4  # new rows are drawn at random
    np.testing.assert_allclose(first_logits, logits_of(with_transformers(stock), ids), atol=tolerance)
    assert np.abs(last_logits - first_logits).max() > 0.05
    check_exports(tmp_path / "still", ids, first_logits)
    check_exports(tmp_path / "moved", ids, last_logits)


@pytest.mark.long
@pytest.mark.parametrize("token_count", [2, 30])  # it has rows for 28 more tokens than its tokenizer has
def test_flan_t5_with_lora_and_added_tokens_still_translates(tmp_path, token_count):
    name, row = (
        "google/flan-t5-small",
        {"source": "Translate to German: The dog is old.", "target": "Der Hund ist alt."},
    )
    (tmp_path / "train.jsonl").write_text(json.dumps(row) + "\n")
    values = {
        "name": "flan",
        "task": "seq2seq",
        "output": str(tmp_path / "run"),
        "model": {"pretrained": name, "lora": {}, "added_tokens": [f"[T{number}]" for number in range(token_count)]},
        "data": {"train": str(tmp_path / "train.jsonl"), "val": str(tmp_path / "train.jsonl")},
        "train": {"max_steps": 1, "batch_size": 1},
        "optimizer": {"lr": 1e-12},
    }
    train(values)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(row["source"], text_target=row["target"], return_tensors="pt")
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    loss, text = stock(**inputs).loss.item(), stock.generate(input_ids=inputs.input_ids, max_new_tokens=12)

    assert history(tmp_path / "run", "val")[0]["loss"] == pytest.approx(loss, rel=1e-3)
    merged = with_transformers(downloaded(tmp_path / "run", tmp_path / "merged", merge=True))
    for model in (with_peft(tmp_path / "run/model"), merged):
        assert model(**inputs).loss.item() == pytest.approx(loss, rel=1e-3)
        assert model.generate(input_ids=inputs.input_ids, max_new_tokens=12).tolist() == text.tolist()
