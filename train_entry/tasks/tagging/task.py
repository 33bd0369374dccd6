"""The tagging task's model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from train_entry.data.conll import Sentence
from train_entry.models.forward import token_logits
from train_entry.models.sources import Source
from train_entry.tasks import classes
from train_entry.tasks.base import Examples, Statistics
from train_entry.tasks.labelling import Batch, LabellingTask
from train_entry.tasks.tagging.entities import entity_counts, entity_scores, marks_entities
from train_entry.tasks.tagging.spec import TaggingSpec
from train_entry.tasks.tagging.windows import Windows, Words

T = TypeVar("T")


class Tagging(TaggingSpec, LabellingTask):
    """The head is linear, so pooling the pieces' logits is pooling their states, and the model stays a stock one."""

    auto_class = transformers.AutoModelForTokenClassification
    tokenizer_defaults = {"add_prefix_space": True}

    def gold(self, example: Sentence) -> Sequence[str | None]:
        return example.tags or [None] * len(example.words)

    def content(self, example: Sentence) -> list[str]:
        return example.words

    def tokenized(self, examples: Examples) -> Windows:
        return Windows(self.tokenizer, [sentence.words for sentence in examples], self.max_length)

    def head_config(self) -> dict[str, Any]:
        depth = {} if self.model_keys.layer is None else {"num_hidden_layers": self.model_keys.layer}
        return super().head_config() | {"word_pooling": self.model_keys.pooling} | depth

    def add_parts(self, model: Any, source: Source | None) -> None:
        if getattr(model.config, "word_pooling", None) != "attention":
            return
        model.word_attention = nn.Linear(model.config.hidden_size, 1, bias=False)
        weight = model.word_attention.weight.detach().zero_()  # so that it starts as the mean
        if source and (file := Path(source.name, "model.safetensors")).exists():
            with safe_open(file, "pt") as stored:
                if "word_attention.weight" in list(stored.keys()):
                    weight.copy_(stored.get_tensor("word_attention.weight"))

    def logits(self, model: Any, inputs: Words) -> Tensor:
        pooling = getattr(model.config, "word_pooling", "first")
        if pooling in ("first", "last"):
            return token_logits(model, inputs.tokens, inputs.first + (inputs.pieces - 1) * (pooling == "last"))[0]
        word = torch.repeat_interleave(inputs.pieces)
        within = torch.arange(len(word), device=word.device) - (inputs.pieces.cumsum(0) - inputs.pieces)[word]
        logits, states = token_logits(model, inputs.tokens, inputs.first[word] + within)
        scores = (
            model.word_attention(states)[:, 0].float() if pooling == "attention" else torch.zeros_like(word).float()
        )
        grid = scores.new_full((len(inputs.first), int(inputs.pieces.max())), -torch.inf)
        weights = grid.index_put((word, within), scores).softmax(1)[word, within].to(logits.device)
        pooled = torch.zeros(len(inputs.first), logits.shape[1], device=logits.device)
        return pooled.index_add(0, word.to(logits.device), logits.float() * weights[:, None])

    def statistics(self, model: Any, output: Tensor, batch: Batch) -> Statistics:
        chosen = [self.labels.names[index] for index in output.argmax(-1).tolist()]
        gold = [tag or "" for tag in batch.gold]
        right = sum(tag == choice for tag, choice in zip(gold, chosen, strict=True))
        counts = (
            entity_counts(_by_sentence(gold, batch), _by_sentence(chosen, batch))
            if marks_entities(self.labels.names)
            else {}
        )
        return {"words": len(gold), "right": right, **counts}

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        accuracy = {"accuracy": statistics["right"] / statistics["words"]}
        return accuracy | (entity_scores(statistics) if marks_entities(self.labels.names) else {})

    def predictions(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        words = classes.class_predictions(self.forward(model, batch), self.labels)
        return [{key: [word[key] for word in sentence] for key in words[0]} for sentence in _by_sentence(words, batch)]


def _by_sentence(values: list[T], batch: Batch) -> Iterator[list[T]]:
    ends = batch.units.cumsum().tolist()
    return (values[start:end] for start, end in zip([0, *ends], ends, strict=False))
