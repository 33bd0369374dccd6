"""Experiments with a tiny decoder, and the tokens that it is trained on."""

import itertools
import json

import numpy as np
import pytest

from tests.support.models.language_models import byte_tokenizer, tiny_language_model
from train_entry import Draw, load_experiment
from train_entry.context import Context
from train_entry.tasks.base import encode_split
from train_entry.tasks.registry import task_of


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return tiny_language_model(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """A decoder whose tokenizer has no chat template."""
    return tiny_language_model(tmp_path_factory.mktemp("base"), tokenizer=byte_tokenizer(chat_template=None))


@pytest.fixture
def experiment(tmp_path, decoder):
    """Returns the values of an experiment that trains and validates on the rows."""

    def values(rows, model=decoder, template=None, **data):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        keys = {"pretrained": str(model)}
        if template:
            (tmp_path / "chat.jinja").write_text(template)
            keys["chat_template"] = str(tmp_path / "chat.jinja")
        return {
            "name": "chat",
            "task": "causal_lm",
            "output": str(tmp_path / "run"),
            "model": keys,
            "data": {"train": str(path), "val": str(path)} | data,
            "train": {"max_steps": 4, "batch_size": 2, "device": "cpu"},
            "optimizer": {"lr": 0.01},
            "validation": {"examples": 0},
        }

    return values


def chat(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def whole_batch(values, training=False):
    """Returns the task, and all the training file's examples as one batch."""
    task = task_of(load_experiment(values))
    task.context = Context()
    task.prepare_preview()
    data = encode_split(task, task.splits().train, training)
    return task, task.batch(data, Draw(np.arange(len(data)), 0 if training else None))


def sequences(tokens):
    return [ids.tolist() for ids in tokens.ids.split(tokens.lengths.tolist())]


def trained_texts(values):
    task, batch = whole_batch(values)
    runs = itertools.groupby(zip(batch.tokens.ids.tolist(), batch.is_target, strict=True), lambda pair: pair[1])
    return [task.tokenizer.decode([id_ for id_, _ in run]) for is_target, run in runs if is_target]
