"""Sample turns that show how a chat template writes. Their texts are easy to find in its output."""

from typing import Any

from train_entry.data.language.chats import Message
from train_entry.tasks.chats.tool_calls import SAMPLE_CALLS, SAMPLE_IDS

_CALLS = [{"id": id_} | call.as_json() for id_, call in zip(SAMPLE_IDS, SAMPLE_CALLS, strict=True)]
_PARAMETERS = {"type": "object", "properties": {"first_key": {"type": "string", "description": "A text."}}}

QUESTION: Message = {"role": "user", "content": "QUESTION"}
ANSWER: Message = {"role": "assistant", "content": "ANSWER"}
REASONED_ANSWER = ANSWER | {"reasoning_content": "REASONING"}
ONE_CALL: Message = {"role": "assistant", "content": "", "tool_calls": _CALLS[:1]}
TWO_CALLS = ONE_CALL | {"tool_calls": _CALLS}
REASONED_CALL = ONE_CALL | {"reasoning_content": "REASONING"}
ANSWER_WITH_CALL = ONE_CALL | ANSWER
RESULT: Message = {"role": "tool", "name": SAMPLE_CALLS[0].name, "tool_call_id": SAMPLE_IDS[0], "content": "RESULT"}
TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": call.name, "description": "A tool.", "parameters": _PARAMETERS}}
    for call in SAMPLE_CALLS
]
REASONING_ON = {"enable_thinking": True, "thinking": True}
"""The variables with which templates let a model reason, where it does not by default."""
