"""Where a chat template comes from, if it is not the model's own."""

from collections.abc import Mapping
from typing import Any

from train_entry.config.section import InputPath, ModelPath
from train_entry.errors import InputError
from train_entry.models.building import load_tokenizer
from train_entry.models.sources import source_of
from train_entry.models.text.tokens import special_tokens_around
from train_entry.runs.starting.identity import input_files

_KEY = "model.chat_template"
_HEADINGS = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content }}\n\n"
    "{% elif message.role == 'user' %}### Instruction:\n{{ message.content }}\n\n"
    "{% elif message.role == 'assistant' %}### Response:\n{{ message.content }}{{ eos_token }}\n\n"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}### Response:\n{% endif %}"
)


def read_template(path: InputPath, revisions: Mapping[str, str]) -> str | dict[str, str]:
    """Returns the template in a file, or that of a tokenizer, which may have several by name."""
    if isinstance(path, ModelPath):
        template: str | dict[str, str] = load_tokenizer(source_of(path, revisions, _KEY), _KEY).chat_template
    else:
        try:
            template = input_files(path, _KEY)[0].read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{_KEY}: {path} is not UTF-8 text. Save it as that.") from None
    if not template:
        raise InputError(f"{_KEY}: {path} has no chat template. Name a chat model, or a .jinja file.")
    return template


def with_defaults(template: str | dict[str, str], params: Mapping[str, Any]) -> str | dict[str, str]:
    """Returns a template that has these values for variables that it is not given, also in other programs."""
    if isinstance(template, dict):
        return {name: str(with_defaults(each, params)) for name, each in template.items()}
    named = {name: value for name, value in params.items() if name.isidentifier()}
    # Jinja drops the line break after a tag, which would otherwise be one that the template starts with.
    # The first default that is set wins, so a run's own come before those of a run that it started from.
    defaults = (f"{{% set {name} = {name} | default({value!r}) %}}\n" for name, value in named.items())
    return "".join(each for each in defaults if not template.startswith(each)) + template


def alpaca_template(tokenizer: Any) -> str:
    """Returns a template that puts Alpaca's headings before the turns, and needs no tokens of its own."""
    adds_bos = tokenizer.bos_token_id in special_tokens_around(tokenizer)[0]
    return "{{ bos_token }}" + _HEADINGS if adds_bos else _HEADINGS
