"""The launcher is the user's side of podtrain. Its functions, such as `submit`, serve notebooks and pipelines."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.actions.jobs.stored_step import Suspension
    from launcher.actions.jobs.suspending import suspend
    from launcher.actions.runs.chatting import chat
    from launcher.actions.runs.downloading import download
    from launcher.actions.submitting.job_plan import Submission
    from launcher.actions.submitting.submission import submit
    from launcher.rendering import render

__all__ = ["Submission", "Suspension", "chat", "download", "render", "submit", "suspend"]

_MODULES = {
    "chat": "actions.runs.chatting",
    "download": "actions.runs.downloading",
    "render": "rendering",
    "submit": "actions.submitting.submission",
    "Submission": "actions.submitting.job_plan",
    "suspend": "actions.jobs.suspending",
    "Suspension": "actions.jobs.stored_step",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command starts quickly.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
