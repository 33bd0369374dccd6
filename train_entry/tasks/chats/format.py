"""How a decoder's examples are written as text, and how its answers are read back."""

import functools
from dataclasses import replace
from typing import Any

from train_entry.data.language.chats import Chat, Message
from train_entry.errors import InputError
from train_entry.tasks.chats import samples
from train_entry.tasks.chats.keys import ChatData, ChatModel
from train_entry.tasks.chats.responses import THINK, Markers, ResponseFormat, ResponseParser
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.chats.template_choice import is_trained_on_chats, is_trained_on_reasoning
from train_entry.tasks.chats.tool_calls import infer_call_syntax
from train_entry.tasks.chats.writing import WrittenChat, write_end_to_end, write_sample, write_with_template

_SETTINGS_LEFT_OUT = "the chat template refuses the row's system, tools or chat_template_kwargs, which are left out."


class ChatFormat:
    """Writes completions and chats for a tokenizer whose template has been chosen, and parses the model's answers."""

    def __init__(self, tokenizer: Any, model_keys: ChatModel, data_keys: ChatData) -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, model_keys.chat_template_params, bool(data_keys.lenient))
        self._is_chat_model = is_trained_on_chats(tokenizer)
        wish = data_keys.use_chat_template
        prompts_as_chats = self._is_chat_model if wish is None else wish
        self._uses_template = {"messages": True, "prompt": prompts_as_chats, "alpaca": wish is not False}
        params = model_keys.model_dump(mode="json")["chat_template_params"]
        self.cache_keys = [prompts_as_chats, self._is_chat_model, params]
        """What the written texts depend on, besides the examples and the tokenizer."""

    @property
    def has_turns(self) -> bool:
        """Whether the model answers in the turns of a template. Otherwise it continues a text."""
        return bool(self.tokenizer.chat_template) and (self._is_chat_model or self._uses_template["prompt"])

    @property
    def turn_end_ids(self) -> list[int]:
        """The tokens that end the assistant's turns. A model that is not trained on chats has none."""
        return self.template.stop_ids if self._is_chat_model else []

    @functools.cached_property
    def parser(self) -> ResponseParser:
        """The parser of the model's answers, which end with a turn's end or with the end-of-text token."""
        tokenizer = self.tokenizer
        found = infer_response_format(self.template) if self.has_turns else ResponseFormat()
        knows_tags = self._is_chat_model and THINK.opening in str(tokenizer.chat_template)
        expects_reasoning = bool(found.reasoning) or knows_tags or is_trained_on_reasoning(tokenizer)
        stop_ids = [id_ for id_ in dict.fromkeys([*self.turn_end_ids, tokenizer.eos_token_id]) if id_ is not None]
        return ResponseParser(tokenizer, stop_ids, replace(found, expects_reasoning=expects_reasoning))

    def write(self, chat: Chat) -> WrittenChat:
        """Returns a chat as text. Raises `InputError` if the template cannot write it."""
        try:
            return self._write(chat)
        except InputError as error:
            turns = [turn for turn in chat.turns if turn.role != "system"]
            if chat.kind != "prompt" or not (turns != chat.turns or chat.tools or chat.template_params):
                raise
            bare = self._write(Chat(chat.row, turns, kind="prompt"))
            self.template.refuse_unless_lenient(error)
            return replace(bare, problems=[*bare.problems, _SETTINGS_LEFT_OUT])

    def _write(self, chat: Chat) -> WrittenChat:
        if not self._uses_template[chat.kind]:
            return write_end_to_end(chat, self.tokenizer)
        if not self.tokenizer.chat_template:
            raise chat.row.error(
                "this chat needs a chat template, and the model has none. "
                "Set model.chat_template to a .jinja file, or to a chat model whose template is to be used."
            )
        return write_with_template(self.template, chat)


def infer_response_format(template: ChatTemplate) -> ResponseFormat:
    """Returns the markers with which the template writes sample turns. Calls that cannot be read get no syntax."""
    found = ResponseFormat(template.reasoning_markers)

    def unparsed(*turns: Message) -> str:
        """Returns what is left of the last sample turn after all that has been found so far."""
        written = write_sample(template, turns, {})
        return found.read(written.reference or "", written.prompt).answer if written else ""

    def with_markers_around_answer(*turns: Message) -> ResponseFormat:
        opening, answer, closing = unparsed(*turns).partition("ANSWER")
        is_wrapped = answer and (opening + closing).strip()
        return replace(found, answer=(*found.answer, Markers(opening, closing))) if is_wrapped else found

    found = with_markers_around_answer(samples.ANSWER)
    # A template may write the markers of an answer before the calls even if there is no answer.
    empty_answer = found.answer[0].closing if found.answer else ""
    calls = [unparsed(turn).removeprefix(empty_answer) for turn in (samples.ONE_CALL, samples.TWO_CALLS)]
    found = replace(found, calls=infer_call_syntax(*calls))
    if found.calls:
        found = with_markers_around_answer(samples.ANSWER_WITH_CALL)
        found = with_markers_around_answer(samples.ONE_CALL, samples.RESULT, samples.ANSWER)
    return found
