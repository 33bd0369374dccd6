"""`chat` for notebooks and programs."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from launcher.actions.runs.locating import Locator
from train_entry.commands.chat.opening import GivenTools, open_conversation
from train_entry.commands.models import Step
from train_entry.console import advising_in_python
from train_entry.errors import InputError, quoted
from train_entry.runs.status import JobReference
from train_entry.storage import Location

if TYPE_CHECKING:
    from train_entry.commands.chat.conversation import Conversation

_ARGUMENTS = {f"--{name}": name for name in ("step", "model", "system", "tools")}


def chat(
    run: str | os.PathLike[str] | Location | JobReference,
    overrides: Mapping[str, Any] | None = None,
    *,
    step: Step | None = None,
    model: str | os.PathLike[str] | None = None,
    system: str | None = None,
    tools: GivenTools | None = None,
    context: str | None = None,
    namespace: str | None = None,
) -> "Conversation":
    """Loads a run's model, as the verb does, and returns a conversation with it. `tools` is a list or a JSON file."""
    if step not in (None, "last") and type(step) is not int:
        raise InputError(f"step: expected a step's number or 'last', not {quoted(step)}.")
    with advising_in_python(_ARGUMENTS):
        locator = Locator(overrides or {}, context, namespace)
        request = locator.model_request(str(run), str(model) if model else None, step)
        return open_conversation(request, system, tools)
