"""Writes completions and chats as text, through the chat template or end to end."""

from dataclasses import dataclass
from typing import Any

from train_entry.data.language.chats import Chat
from train_entry.data.language.examples import Completion
from train_entry.data.reading import refuse_or_warn
from train_entry.errors import InputError
from train_entry.models.text.tokens import special_tokens_around
from train_entry.tasks.chats.answers import WrittenChat, written_chat
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.chats.turns import MarkedText

_TOOLS_LEFT_OUT = "the row has tools, which only a chat template can show the model. Set data.use_chat_template: true."
_SETTINGS_LEFT_OUT = "the chat template refuses the row's system, tools or chat_template_kwargs, which are left out."


@dataclass(frozen=True)
class Written:
    """A completion or a chat as text, after the tokens `before`. Without an answer, that text is the prompt."""

    before: list[int]
    chat: Chat
    text: WrittenChat
    has_template: bool


class ExampleWriter:
    """Writes examples. The two flags say whether those rows go through the template, as chats always do."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, prompts_as_chats: bool, alpaca_as_chats: bool) -> None:
        self.template = template
        self._tokenizer = tokenizer
        self._prompts_as_chats = prompts_as_chats
        self._alpaca_as_chats = alpaca_as_chats
        self._before = special_tokens_around(tokenizer)[0]

    def write(self, example: Completion | Chat) -> Written:
        try:
            return self._written(example)
        except InputError as error:
            if not (isinstance(example, Completion) and (example.system or example.tools or example.template_params)):
                raise
            bare = self._written(Completion(example.row, example.prompt, example.completion))
            if not self.template.is_lenient:
                refuse_or_warn(str(error), is_lenient=False)
            bare.text.marked.problems.append(_SETTINGS_LEFT_OUT)
            return bare

    def _written(self, example: Completion | Chat) -> Written:
        chat = example.as_chat() if isinstance(example, Completion) else example
        if isinstance(example, Completion) and not self._prompts_as_chats:
            return self._joined(chat, "")
        if chat.is_alpaca and not self._alpaca_as_chats:
            return self._joined(chat, "\n")
        if not self._tokenizer.chat_template:
            raise chat.row.error(
                "this chat needs a chat template, and the model has none. "
                "Set model.chat_template to a .jinja file, or to a chat model whose template is to be used."
            )
        if chat.row.is_labelled:
            return Written([], chat, written_chat(self.template, chat), True)
        prompt = self.template.render(chat, chat.messages[: chat.answer_index], True)
        return Written([], chat, WrittenChat(MarkedText(prompt, []), prompt, None), True)

    def _joined(self, chat: Chat, separator: str) -> Written:
        """Writes the turns one after another.

        The end-of-text token follows each answer, a line break the system prompt, and `separator` each question.
        """
        text, prompt, reference, spans, index = "", None, None, [], chat.answer_index
        for number, turn in enumerate(chat.turns):
            content = turn.message["content"]
            if turn.role != "assistant":
                text += content + ("\n" if turn.role == "system" else separator)
                continue
            content = content.removesuffix(self.end_of_text())
            if number == index:
                prompt, reference = text, content
            answer = content + self.end_of_text()
            spans.append((len(text), len(text) + len(answer)))
            text += answer
        prompt = text if prompt is None else prompt
        problems = [_TOOLS_LEFT_OUT] if chat.tools else []
        marked = MarkedText(text, spans, problems) if chat.row.is_labelled else MarkedText(prompt, [], problems)
        has_own_start = self._before and text.startswith(self._tokenizer.decode(self._before))
        return Written([] if has_own_start else self._before, chat, WrittenChat(marked, prompt, reference), False)

    def end_of_text(self) -> str:
        if self._tokenizer.eos_token is None:
            raise InputError("model.tokenizer: it has no end-of-text token. Set model.tokenizer_params.eos_token.")
        return str(self._tokenizer.eos_token)
