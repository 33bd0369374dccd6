"""The causal-LM task's keys and data."""

from collections.abc import Iterator, Mapping
from typing import Any

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath
from train_entry.data.language.chats import Chat
from train_entry.data.language.examples import Document, Example, given_chat, read_examples
from train_entry.data.streams import Examples, Stream
from train_entry.data.tables.rows import Row
from train_entry.errors import InputError, quoted
from train_entry.tasks.chats.keys import ChatData, ChatModel
from train_entry.tasks.language.keys import GENERATION_METRICS, LANGUAGE_METRICS, GenerativeModel, logged_generations
from train_entry.tasks.row_examples import given_row
from train_entry.tasks.specs import CorpusSpec, Splits, choosing_examples

_COLUMN_OF_ROLE = {"system": "system", "user": "prompt", "assistant": "completion"}


class CausalModel(ChatModel, GenerativeModel):
    """A decoder, with its chat template and the keys of its generation."""


class CausalLMSpec(CorpusSpec):
    """The keys, metrics and files of a decoder's training."""

    Model = CausalModel
    Data = ChatData
    takes_scorers = True
    model_keys: CausalModel
    data_keys: ChatData

    @property
    def scores_generations(self) -> bool:
        """Whether validation generates for every example, which takes far longer than the loss does."""
        return self.model_keys.generation is not None or self._key_that_needs_references() is not None

    def metrics(self) -> dict[str, Mode]:
        return LANGUAGE_METRICS

    def check_data(self, splits: Splits) -> None:
        """Refuses a metric of generations for a split that has no answers."""
        key = self._key_that_needs_references()
        chooses = key == "validation.metric" or self.experiment.validation.choosing_scorer
        name, examples = choosing_examples(self, splits) if chooses else ("validation", splits.val)
        if not (key and splits.val):
            return
        if not (isinstance(examples, Stream) and any(isinstance(example, Chat) for example in examples)):
            raise InputError(
                f"{key}: the {name} data is raw text, and has no answers to compare generations with. "
                "Remove the key, or use prompts with completions, or chats."
            )

    def logged_predictions(self, examples: Examples) -> int:
        if isinstance(examples[0], Chat):
            return logged_generations(self.experiment)
        return super().logged_predictions(examples)

    def stream(self, path: DataPath, labelled: bool) -> Iterator[Example]:
        return read_examples(path, self.data_keys, labelled)

    def example_of(self, value: Any, number: int) -> Example:
        if isinstance(value, Example):
            return value
        if isinstance(value, str):
            return Chat.of_prompt(given_row(value, ["text"], number), value)
        if isinstance(value, list | tuple) and all(isinstance(message, Mapping) for message in value):
            messages = list(map(dict, value))
            return given_chat(Row("the list", number, {"messages": messages}, {}, is_labelled=False), messages)
        raise InputError(f"Item {number} of the list is {quoted(value)}, and must be a text or a list of messages.")

    def content(self, example: Example) -> Any:
        return self.sample(example)

    def size(self, example: Example) -> int:
        if isinstance(example, Chat):
            return len(repr(example.messages)) + len(repr(example.tools))
        return len(example.text)

    def sample(self, example: Any) -> dict[str, Any]:
        if not isinstance(example, Chat):
            return {"text": example.text} if isinstance(example, Document) else {}
        if example.kind == "prompt":
            return {_COLUMN_OF_ROLE[message["role"]]: message["content"] for message in example.messages}
        return {"messages": example.messages} | ({"tools": example.tools} if example.tools else {})

    def shown(self, example: Any) -> dict[str, Any]:
        """Returns the cells of a chat's row. Raw text shows none, and its predictions have the opening instead."""
        return example.row.cells if isinstance(example, Chat) else {}

    def _key_that_needs_references(self) -> str | None:
        """Returns the key, if there is one, that asks for generations to be compared with the data's answers."""
        validation = self.experiment.validation
        if self.experiment.metric_and_source[0].removeprefix("train_") in GENERATION_METRICS:
            return "validation.metric"
        if validation.scorers:
            return "validation.scorers"
        return None if validation.answer_pattern is None else "validation.answer_pattern"
