"""podtrain's Python API. Names load on first use, so that importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

import train_entry
from train_entry.pod_contract import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from launcher import *  # noqa: F403
    from train_entry import *  # noqa: F403
else:
    # These are spelled out so that training never imports `launcher`, which a user's own launcher.py would hide.
    _LAUNCHER_NAMES = ["Submission", "Suspension", "chat", "download", "render", "submit", "suspend"]
    __all__ = [*train_entry.__all__, *_LAUNCHER_NAMES]

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("launcher") if name in _LAUNCHER_NAMES else train_entry, name)

    def __dir__() -> list[str]:
        return __all__
