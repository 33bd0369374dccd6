"""Chooses a run's chat template, and records in the tokenizer's config what the model is trained on."""

import itertools
from collections.abc import Mapping
from typing import Any

from train_entry.config.section import InputPath, ModelPath
from train_entry.console import log
from train_entry.data.language.chats import Chat
from train_entry.data.mixing.streams import by_source
from train_entry.data.streams import Examples
from train_entry.errors import InputError
from train_entry.models.building import load_tokenizer
from train_entry.models.sources import source_of
from train_entry.models.text.tokens import special_tokens_around
from train_entry.runs.starting.identity import input_files
from train_entry.tasks.chats import samples
from train_entry.tasks.chats.keys import ChatData, ChatModel
from train_entry.tasks.chats.responses import THINK
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.chats.writing import write_sample

_KEY = "model.chat_template"
_TRAINED_ON = "podtrain_trained_on"
"""The entry of the exported tokenizer's config that says how a plain prompt is to be written for the model."""
_REASONS = "podtrain_reasons"
"""The entry there that says that the model was trained on reasoning."""
_EXAMPLES_TO_SEARCH = 1000
_ALPACA_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content }}\n\n"
    "{% elif message.role == 'user' %}### Instruction:\n{{ message.content }}\n\n"
    "{% elif message.role == 'assistant' %}### Response:\n{{ message.content }}{{ eos_token }}\n\n"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}### Response:\n{% endif %}"
)


def choose_template(
    tokenizer: Any, model_keys: ChatModel, data_keys: ChatData, examples: Examples, revisions: Mapping[str, str]
) -> None:
    """Gives the tokenizer the template with which a run trains on `examples`.

    The first example of each source stands for its shape, and the shape that needs a template most decides.
    """
    named, wish, sources = model_keys.chat_template, data_keys.use_chat_template, by_source(examples).values()
    kinds = {first.kind for source in sources if isinstance(first := next(iter(source), None), Chat)}
    kind = next((each for each in ("messages", "alpaca", "prompt") if each in kinds), None)
    if named:
        tokenizer.chat_template = _read_template(named, revisions)
    elif kind == "alpaca" and wish is not False and not tokenizer.chat_template:
        log.info('The model has no chat template, so "### Instruction:" and "### Response:" head the turns.')
        adds_bos = tokenizer.bos_token_id in special_tokens_around(tokenizer)[0]
        tokenizer.chat_template = "{{ bos_token }}" + _ALPACA_TEMPLATE if adds_bos else _ALPACA_TEMPLATE

    by_default = kind == "alpaca" or bool(named)
    on_chats = kind == "messages" or (kind is not None and (by_default if wish is None else wish))
    tokenizer.init_kwargs[_TRAINED_ON] = "chats" if on_chats else "text"
    searched = (example for source in sources for example in itertools.islice(source, _EXAMPLES_TO_SEARCH))
    has_reasoning = kind is not None and any(map(_has_reasoning, searched))
    if has_reasoning:
        tokenizer.init_kwargs[_REASONS] = True

    if is_trained_on_chats(tokenizer):
        params = model_keys.model_dump(mode="json")["chat_template_params"]
        switch = _reasoning_switch(ChatTemplate(tokenizer, params)) if has_reasoning else {}
        for name in switch.keys() - params.keys():
            log.info("The data has reasoning, so the chat template gets %s: true (model.chat_template_params).", name)
        # With the training's variables as its defaults, the exported template gives the same prompt anywhere.
        tokenizer.chat_template = _with_defaults(tokenizer.chat_template, switch | params)


def restore_template(tokenizer: Any, model_keys: ChatModel, revisions: Mapping[str, str]) -> None:
    """Gives `model.chat_template` to the tokenizer of a model that was trained elsewhere. An export has its own."""
    if model_keys.chat_template and _TRAINED_ON not in tokenizer.init_kwargs:
        tokenizer.chat_template = _read_template(model_keys.chat_template, revisions)


def is_trained_on_chats(tokenizer: Any) -> bool:
    """Tells whether the model is trained on chats. One from elsewhere is taken to be, if it has a template."""
    return bool(tokenizer.chat_template) and tokenizer.init_kwargs.get(_TRAINED_ON) != "text"


def is_trained_on_reasoning(tokenizer: Any) -> bool:
    return bool(tokenizer.init_kwargs.get(_REASONS))


def _read_template(path: InputPath, revisions: Mapping[str, str]) -> str | dict[str, str]:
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


def _has_reasoning(example: Any) -> bool:
    answers = [turn.message for turn in example.turns if turn.is_trained] if isinstance(example, Chat) else []
    return any("reasoning_content" in each or THINK.closing in each["content"] for each in answers)


def _reasoning_switch(template: ChatTemplate) -> dict[str, Any]:
    """Returns the variable without which the template would not train on reasoning, if there is one."""

    def kinds_of_reasoning(params: Mapping[str, Any]) -> int:
        chats = (write_sample(template, [turn], params) for turn in (samples.REASONED_ANSWER, samples.REASONED_CALL))
        return sum("REASONING" in written.text for written in chats if written)

    return max([{}, *({name: value} for name, value in samples.REASONING_ON.items())], key=kinds_of_reasoning)


def _with_defaults(template: str | dict[str, str], params: Mapping[str, Any]) -> str | dict[str, str]:
    """Returns the template with these values as the defaults of its variables."""
    if isinstance(template, dict):
        return {name: str(_with_defaults(each, params)) for name, each in template.items()}
    named = {name: value for name, value in params.items() if name.isidentifier()}
    # Jinja drops the line break after a tag, which would otherwise be one that the template starts with.
    # The first default that is set wins, so a run's own come before those of a run that it started from.
    defaults = (f"{{% set {name} = {name} | default({value!r}) %}}\n" for name, value in named.items())
    return "".join(each for each in defaults if not template.startswith(each)) + template
