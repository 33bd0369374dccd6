"""Writes a chat as text for training, so that its last trained turn follows the prompt that generation starts from.

Many templates write an answer in a way that does not go on from their generation prompt. DeepSeek-R1's prompt ends
with `<think>`, and its answers have no such tag. Servers use the prompt, so the prompt stays and the answer is fitted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from train_entry.data.language.chats import Chat, Message, Turn
from train_entry.data.tables.rows import Row
from train_entry.errors import InputError
from train_entry.tasks.chats import samples
from train_entry.tasks.chats.responses import THINK
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.chats.turns import REASONING, Layout, Span

_TOOLS_LEFT_OUT = "the row has tools, which only a chat template can show the model. Set data.use_chat_template: true."


@dataclass(frozen=True)
class WrittenChat:
    """A chat as text, which starts with its prompt for generation. Without an answer, the text is that prompt."""

    chat: Chat
    text: str
    spans: list[Span]
    """The ranges of the characters that are trained on."""
    prompt: str
    reference: str | None
    """The text of the last trained turn, from the end of the prompt to the token that ends the turn."""
    problems: list[str] = field(default_factory=list)
    """What the user should know about the text."""
    has_template: bool = True


def write_with_template(template: ChatTemplate, chat: Chat) -> WrittenChat:
    """Writes a chat through the template. Raises `InputError` if its turns cannot be told apart with certainty."""
    index = chat.answer_index
    if not chat.row.is_labelled:
        prompt = template.render(chat, chat.messages[:index], as_prompt=True)
        return WrittenChat(chat, prompt, [], prompt, None)

    assert index is not None
    whole = Layout(template, chat)
    spans, prompt = whole.trained_spans(), whole.prompt
    if whole.text.startswith(prompt):
        reference = template.without_end(whole.text[len(prompt) : spans[-1][1]])
        return WrittenChat(chat, whole.text, spans, prompt, reference, whole.problems())
    if index < len(chat.turns) - 1:  # later turns are not trained, and may change how the answer is written
        return write_with_template(template, replace(chat, turns=chat.turns[: index + 1]))

    history = Layout(template, replace(chat, turns=chat.turns[:index]), as_prompt=True)
    answer, omissions = _fitted_answer(template, whole, spans[-1], chat.messages[index])
    spans = [*history.trained_spans(), (len(prompt), len(prompt) + len(answer))]
    return WrittenChat(chat, prompt + answer, spans, prompt, template.without_end(answer), history.problems(omissions))


def write_end_to_end(chat: Chat, tokenizer: Any) -> WrittenChat:
    """Writes the turns one after another, with no template.

    The end-of-text token follows each answer, and a line break the system prompt and each of Alpaca's instructions.
    """
    text, prompt, reference, spans, index = "", None, None, [], chat.answer_index
    for number, turn in enumerate(chat.turns):
        content = turn.message["content"]
        if turn.role != "assistant":
            text += content + ("\n" if turn.role == "system" or chat.kind == "alpaca" else "")
            continue
        end = end_of_text(tokenizer)
        content = content.removesuffix(end)
        if number == index:
            prompt, reference = text, content
        spans.append((len(text), len(text) + len(content + end)))
        text += content + end
    prompt = text if prompt is None else prompt
    if not chat.row.is_labelled:
        text, spans = prompt, []
    problems = [_TOOLS_LEFT_OUT] if chat.tools else []
    return WrittenChat(chat, text, spans, prompt, reference, problems, has_template=False)


def write_sample(template: ChatTemplate, messages: Sequence[Message], params: Mapping[str, Any]) -> WrittenChat | None:
    """Writes the sample question and these messages, or returns None if the template cannot."""
    turns = [Turn(message, message["role"] == "assistant") for message in (samples.QUESTION, *messages)]
    tools = samples.TOOLS if "tool_calls" in messages[0] else None
    try:
        return write_with_template(template, Chat(Row("a sample", 1, {}, {}), turns, tools, dict(params)))
    except InputError:
        return None


def end_of_text(tokenizer: Any) -> str:
    """Returns the tokenizer's end-of-text token, and refuses a tokenizer that has none."""
    if (token := tokenizer.eos_token) is None:
        raise InputError("model.tokenizer: it has no end-of-text token. Set model.tokenizer_params.eos_token.")
    return str(token)


def _fitted_answer(template: ChatTemplate, whole: Layout, span: Span, message: Message) -> tuple[str, list[str]]:
    """Returns the last turn with its reasoning if the prompt opens that, and else without. Also what it leaves out."""
    (start, end), prompt = span, whole.prompt
    markers, answer = template.reasoning_markers or THINK, whole.text[start:end]
    omissions, is_open = whole.omissions(of_last_turn=True), markers.are_open_after(prompt)
    reasoning, rest = markers.split(answer, is_open or markers.are_open_after(whole.text[:start]))
    if not is_open:
        is_closed = prompt.rstrip().endswith(markers.closing.strip())
        return (rest, [*omissions, *([REASONING] if reasoning else [])]) if is_closed else (answer, omissions)
    reasoning = reasoning or message.get("reasoning_content") or THINK.split(message["content"], is_open=True)[0]
    closing = f"\n{THINK.closing}\n\n" if markers is THINK and prompt.endswith("\n") else markers.closing
    return (reasoning or "").strip() + closing + rest.lstrip("\n"), [each for each in omissions if each != REASONING]
