"""The example's own metric. A scorer has the signature of a reward function in TRL."""

from typing import Any

Messages = list[dict[str, Any]]


def right_action(completions: list[Messages], references: list[Messages], **columns: Any) -> list[float]:
    """Gives 1 for the right calls with the right arguments, or for an answer in any words where no call is due."""
    scores = []
    for [message], [reference] in zip(completions, references, strict=True):
        calls, due = message.get("tool_calls") or [], reference.get("tool_calls") or []
        scores.append(float(calls == due and bool(calls or message["content"].strip())))
    return scores
