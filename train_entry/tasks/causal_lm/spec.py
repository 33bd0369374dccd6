"""The causal-LM task's keys and data."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from train_entry.config.section import DataPath, InputPath, ModelPath, check_no_credentials
from train_entry.data.language.chats import Chat
from train_entry.data.language.examples import Completion, Document, Example, given_chat, read_examples
from train_entry.data.language.shapes import LanguageData
from train_entry.data.streams import Examples
from train_entry.data.tables import Row
from train_entry.errors import InputError, quoted
from train_entry.models.config import MaxLength
from train_entry.tasks.given import given_row
from train_entry.tasks.language.corpus_spec import CorpusSpec
from train_entry.tasks.language.generative_spec import GenerativeModel, GenerativeSpec

DEFAULT_MAX_LENGTH = 2048
"""The most tokens in a sequence by default, however many more the model could take."""


def _file_or_model(value: Any) -> Any:
    if not isinstance(value, str) or not value.strip() or "\0" in value or value.endswith((".jinja", ".jinja2", ".j2")):
        return value
    if "{{" in value or "{%" in value:
        raise ValueError("expected a file or a model. Save the template as a .jinja file, and name that.")
    check_no_credentials(value)
    return ModelPath(value)


class CausalModel(GenerativeModel):
    """A decoder, and the template that writes chats for it."""

    chat_template: Annotated[InputPath, BeforeValidator(_file_or_model)] | None = None
    """A .jinja file, or a model or tokenizer whose template is taken. The default is the model's own."""
    chat_template_params: dict[str, Any] = Field(default_factory=dict)
    """Further variables of the template, such as `enable_thinking`."""


class CausalData(LanguageData):
    max_length: MaxLength | None = None
    use_chat_template: bool | None = None
    """Whether plain prompts and Alpaca's rows are written as chats. By default, Alpaca's are."""


class CausalLMSpec(GenerativeSpec, CorpusSpec):
    """The keys, metrics and files of a decoder's training."""

    Model = CausalModel
    Data = CausalData
    model_keys: CausalModel
    data_keys: CausalData

    def stream(self, path: DataPath, labelled: bool) -> Iterator[Example]:
        return read_examples(path, self.data_keys, labelled)

    def example_of(self, value: Any, number: int) -> Example:
        if isinstance(value, Example):
            return value
        if isinstance(value, str):
            return Completion(given_row(value, ["text"], number), value, None)
        if isinstance(value, list | tuple) and all(isinstance(message, Mapping) for message in value):
            messages = list(map(dict, value))
            return given_chat(Row("the list", number, {"messages": messages}, {}, is_labelled=False), messages)
        raise InputError(f"Item {number} of the list is {quoted(value)}, and must be a text or a list of messages.")

    def has_references(self, examples: Examples) -> bool:
        return isinstance(next(iter(examples)), Completion | Chat)

    def content(self, example: Example) -> Any:
        return self.sample(example)

    def size(self, example: Example) -> int:
        if isinstance(example, Chat):
            return len(repr(example.messages)) + len(repr(example.tools))
        if isinstance(example, Document):
            return len(example.text)
        return len(example.prompt) + len(example.completion or "")

    def sample(self, example: Any) -> dict[str, Any]:
        if isinstance(example, Chat):
            return {"messages": example.messages} | ({"tools": example.tools} if example.tools else {})
        if isinstance(example, Completion):
            answer = {} if example.completion is None else {"completion": example.completion}
            system = {} if example.system is None else {"system": example.system}
            return system | {"prompt": example.prompt} | answer
        return {"text": example.text} if isinstance(example, Document) else {}

    def shown(self, example: Any) -> dict[str, Any]:
        """Raw text has no fields to show. It is split, and each prediction has the opening that it continues."""
        return example.row.cells if isinstance(example, Completion | Chat) else {}
