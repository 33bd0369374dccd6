"""Checks what a conversation is given, and only then imports torch and loads the model."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from train_entry.commands.inference import load_model
from train_entry.commands.models import ModelRequest, find_model
from train_entry.data.files import data_files
from train_entry.data.language.chats import read_tools
from train_entry.data.tables.rows import Row
from train_entry.data.text import read_lines
from train_entry.errors import InputError, quoted
from train_entry.storage import Location
from train_entry.storage.scratch import scratch_folder
from train_entry.tasks.language.keys import GenerativeModel

if TYPE_CHECKING:
    from train_entry.commands.chat.conversation import Conversation

GivenTools = str | os.PathLike[str] | Sequence[Mapping[str, Any]]
"""The descriptions of tools, or a JSON file that has them."""

_MOST_BYTES_OF_TOOLS = 10_000_000


def open_conversation(request: ModelRequest, system: str | None, tools: GivenTools | None) -> "Conversation":
    """Returns a conversation with the model that `predict` would use."""
    described = None if tools is None else _read_tools(tools, request.endpoint)
    with scratch_folder() as scratch:
        found = find_model(request, scratch / "model", labelled=False)
        if not isinstance(found.experiment.model, GenerativeModel):
            raise InputError(
                f"The task {found.experiment.task} generates no text, so it cannot chat. Use `podtrain predict`."
            )
        loaded = load_model(found, request, scratch)
    from train_entry.commands.chat.conversation import Conversation

    return Conversation(loaded, system, described)


def _read_tools(tools: GivenTools, endpoint: str | None) -> list[dict[str, Any]]:
    if isinstance(tools, str | os.PathLike):
        file = data_files(Location.parse(tools, endpoint))[0]
        row, value = Row(str(file), 1, {}, {}), _json_in(file)
    else:
        row, value = Row("the tools", 1, {}, {}), list(tools)
    found = read_tools(row, "the tools", value.get("tools", value) if isinstance(value, dict) else value)
    if not found or not all("type" in tool for tool in found):
        raise row.error(f"expected a list of tools, each with a name and parameters, and found {quoted(value)}.")
    return found


def _json_in(file: Location) -> Any:
    if file.size() > _MOST_BYTES_OF_TOOLS:
        raise InputError(f"--tools: {file} is over the limit of {_MOST_BYTES_OF_TOOLS:,} bytes.")
    try:
        return json.loads("\n".join(read_lines(file)))
    except (ValueError, RecursionError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", "too deep or too large")
        raise InputError(f"{file}:{line}: not valid JSON ({cause}). Write one list of tools.") from None
