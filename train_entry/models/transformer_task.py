"""The part of a task that builds, saves and loads a transformers model with its tokenizer."""

from pathlib import Path
from typing import Any

import torch

from train_entry.models.building import build_tokenizer, build_transformer, load_tokenizer, max_length
from train_entry.models.sources import Source, loading, source_of
from train_entry.tasks.base import Task


class TransformerTask(Task):
    auto_class: Any
    tokenizer: Any
    max_length: int

    def head_config(self) -> dict[str, Any]:
        """Config values that come from the data."""
        return {}

    def build_model(self) -> Any:
        keys, revisions = self.model_keys, self.context.revisions
        self.tokenizer = build_tokenizer(keys, revisions)
        source = keys.pretrained and source_of(keys.pretrained, revisions)
        model = build_transformer(keys, self.auto_class, source, self.tokenizer, **self.head_config())
        self.max_length = max_length(model, self.tokenizer, self.data_keys.max_length)
        return model

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder, max_shard_size="1000GB")
        self.tokenizer.model_max_length = self.max_length  # so that a pipeline cuts where training did
        self.tokenizer.save_pretrained(folder)

    def load(self, folder: Path) -> Any:
        source = Source(str(folder))
        self.tokenizer = load_tokenizer(source, "model")
        with loading("model", folder):
            model = source.load(self.auto_class, dtype=torch.float32)
        self.max_length = max_length(model, self.tokenizer, self.data_keys.max_length)
        return model
