"""The keys that say how examples are written for a decoder. This module imports no torch."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from train_entry.config.section import InputPath, ModelPath, check_no_credentials
from train_entry.data.language.shapes import LanguageData
from train_entry.models.config import MaxLength, TransformerModel


def _file_or_model(value: Any) -> Any:
    if not isinstance(value, str) or not value.strip() or "\0" in value or value.endswith((".jinja", ".jinja2", ".j2")):
        return value
    if "{{" in value or "{%" in value:
        raise ValueError("expected a file or a model. Save the template as a .jinja file, and name that.")
    check_no_credentials(value)
    return ModelPath(value)


class ChatModel(TransformerModel):
    """A decoder, and the template that writes chats for it."""

    chat_template: Annotated[InputPath, BeforeValidator(_file_or_model)] | None = None
    """A .jinja file, or a model or tokenizer whose template is taken. The default is the model's own."""
    chat_template_params: dict[str, Any] = Field(default_factory=dict)
    """Further variables of the template, such as `enable_thinking`."""


class ChatData(LanguageData):
    """Documents, completions or chats."""

    max_length: MaxLength | None = None
    use_chat_template: bool | None = None
    """Whether plain prompts and Alpaca's rows are written as chats. By default, Alpaca's are."""
