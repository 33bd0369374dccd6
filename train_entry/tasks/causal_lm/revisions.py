"""Tells which examples version 2 of the rules treats differently from version 1."""

import re
from collections.abc import Sequence

from train_entry.data.language.chats import Chat
from train_entry.data.language.examples import Completion
from train_entry.data.tables import normalized_name
from train_entry.tasks.chats.responses import ResponseParser
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.chats.writing import Written

_LOSS_FLAG = re.compile(r"""loss(_scale|_mask)?["']:""")


def is_read_differently(example: Completion | Chat, written: Written, template: ChatTemplate) -> bool:
    """Tells whether an example's tokens or targets depend on a field or a spelling that version 1 did not know."""
    chat = written.chat
    has_untrained_answer = any(turn.role == "assistant" and not turn.is_trained for turn in chat.turns)
    return (
        "functions" in map(normalized_name, chat.row.cells)
        or (has_untrained_answer and bool(_LOSS_FLAG.search(str(chat.row.cells))))
        or (isinstance(example, Completion) and bool(example.system or example.tools or example.template_params))
        or (written.has_template and list(map(template.dialect.spelled, chat.messages)) != chat.messages)
    )


def is_scored_differently(written: Written, prompt_ids: Sequence[int], parser: ResponseParser) -> bool:
    """Tells whether a reference is more than the plain text of the assistant's last turn, which version 1 compared."""
    if (reference := written.text.reference) is None:
        return False
    content = next(turn.message["content"] for turn in reversed(written.chat.turns) if turn.role == "assistant")
    return reference.strip() != content.strip() or not parser.is_plain(reference, prompt_ids)
