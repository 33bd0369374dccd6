"""The part of a task that builds, saves and loads a transformers model with its tokenizer."""

from pathlib import Path
from typing import Any, ClassVar

from train_entry.config.section import ModelPath
from train_entry.models.building import build_tokenizer, build_transformer, load_fine_tuned, load_tokenizer, max_length
from train_entry.models.freezing import freeze
from train_entry.models.sources import Source, source_of
from train_entry.runs.model_card import experiment_behind
from train_entry.storage import Location
from train_entry.tasks.base import Splits, Task


class TransformerTask(Task):
    auto_class: ClassVar[Any]
    tokenizer_defaults: ClassVar[dict[str, Any]] = {}
    tokenizer: Any
    max_length: int
    vocabulary_size: int
    origin: Source | None = None
    """The model of `train.init_from`."""
    origin_task: str | None = None

    def head_config(self) -> dict[str, Any]:
        """Config values that come from the data or the task's own keys."""
        return {}

    def add_parts(self, model: Any, source: Source | None) -> None:
        """Gives the model the weights that a stock one lacks."""

    def build_model(self) -> Any:
        keys, revisions = self.model_keys, self.context.revisions
        if self.origin:
            keys = keys.model_copy(update={"pretrained": ModelPath(self.origin.name), "tokenizer": None})
        self.tokenizer = build_tokenizer(keys, revisions, **self.tokenizer_defaults)
        source = keys.pretrained and source_of(keys.pretrained, revisions)
        model = build_transformer(keys, self.auto_class, source, self.tokenizer, **self.head_config())
        self.add_parts(model, source)
        self._note_limits(model)
        freeze(model, keys.freeze)
        return model

    def continue_from(self, folder: Path, splits: Splits) -> Any:
        self.origin = Source(str(folder))
        self.origin_task = (experiment_behind(Location(str(folder))) or {}).get("task")
        self.setup(splits)
        return self.build_model()

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder, max_shard_size="1000GB")
        self.tokenizer.model_max_length = self.max_length  # so that a pipeline cuts where training did
        self.tokenizer.save_pretrained(folder)

    def load(self, folder: Path) -> Any:
        return self.load_pretrained(ModelPath(str(folder)))

    def load_pretrained(self, path: ModelPath) -> Any:
        source, keys = source_of(path, self.context.revisions), self.model_keys
        self.tokenizer = load_tokenizer(source, "model", keys.tokenizer_class, **self.tokenizer_defaults)
        model = load_fine_tuned(keys, self.auto_class, source, self.experiment.task)
        self.add_parts(model, source)
        self._note_limits(model)
        return model

    def _note_limits(self, model: Any) -> None:
        self.max_length = max_length(model, self.tokenizer, self.data_keys.max_length)
        self.vocabulary_size = len(model.get_input_embeddings().weight)
