import json

import pytest

from tests.support.models.language_models import byte_tokenizer, tiny_language_model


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
