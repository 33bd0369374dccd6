"""Writes a chat so that its last trained turn follows the very prompt from which the model will generate.

Many templates write an answer in a way that does not go on from their generation prompt. DeepSeek-R1's prompt ends
with `<think>`, and its answers have no such tag. Servers use the prompt, so the prompt stays and the answer is fitted.
"""

import dataclasses
from dataclasses import dataclass

from train_entry.data.language.chats import Chat, Message
from train_entry.tasks.chats.responses import THINK
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.chats.turns import REASONING, Layout, MarkedText


@dataclass(frozen=True)
class WrittenChat:
    """A chat's text for training, which starts with its prompt for generation."""

    marked: MarkedText
    prompt: str
    reference: str | None
    """The text of the last trained turn, from the end of the prompt to the token that ends the turn."""
    is_fitted: bool = False
    """Whether the text is not the one that the template makes of the whole chat."""


def written_chat(template: ChatTemplate, chat: Chat) -> WrittenChat:
    """Returns the text of a chat that has an answer. Raises `InputError` if its turns cannot be told with certainty."""
    index, whole = chat.answer_index, Layout(template, chat)
    assert index is not None
    spans, prompt = whole.trained_spans(), whole.prompt_before(index)
    if whole.text.startswith(prompt):
        marked = MarkedText(whole.text, spans, whole.problems())
        return WrittenChat(marked, prompt, template.without_end(whole.text[len(prompt) : spans[-1][1]]))
    if index < len(chat.turns) - 1:  # later turns are not trained, and may change how the answer is written
        shorter = written_chat(template, dataclasses.replace(chat, turns=chat.turns[: index + 1]))
        return dataclasses.replace(shorter, is_fitted=True)

    start, end = spans[-1]
    history = Layout(template, dataclasses.replace(chat, turns=chat.turns[:index]), as_prompt=True)
    answer, omissions = _fitted_answer(template, prompt, whole, start, end, chat.messages[index])
    spans = [*history.trained_spans(), (len(prompt), len(prompt) + len(answer))]
    marked = MarkedText(prompt + answer, spans, history.problems(omissions))
    return WrittenChat(marked, prompt, template.without_end(answer), is_fitted=True)


def _fitted_answer(
    template: ChatTemplate, prompt: str, whole: Layout, start: int, end: int, message: Message
) -> tuple[str, list[str]]:
    """Returns the last turn with its reasoning if the prompt opens that, and else without. Also what it leaves out."""
    markers, answer = template.reasoning_markers or THINK, whole.text[start:end]
    omissions, is_open = whole.omissions(of_last_turn=True), markers.are_open_after(prompt)
    reasoning, rest = markers.split(answer, is_open or markers.are_open_after(whole.text[:start]))
    if not is_open:
        is_closed = prompt.rstrip().endswith(markers.closing.strip())
        return (rest, [*omissions, *([REASONING] if reasoning else [])]) if is_closed else (answer, omissions)
    reasoning = reasoning or message.get("reasoning_content") or THINK.split(message["content"], is_open=True)[0]
    closing = f"\n{THINK.closing}\n\n" if markers is THINK and prompt.endswith("\n") else markers.closing
    return (reasoning or "").strip() + closing + rest.lstrip("\n"), [each for each in omissions if each != REASONING]
