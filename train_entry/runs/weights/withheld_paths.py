"""Keeps local paths, buckets and secrets out of the experiment that an export carries, since that may be published.

Each path becomes `withheld/KEY/NAME`. The machine that made the export keeps the whole experiment in its cache under
KEY, so that `evaluate` finds the data there as it does for any other download.
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from train_entry.config.document import nested_values
from train_entry.redaction import without_secrets
from train_entry.storage import Location
from train_entry.storage.cache import cache_root
from train_entry.storage.data_sets.address import is_hub_data
from train_entry.storage.records import digest

_WITHHELD = re.compile(r"withheld/(?P<key>[0-9a-f]{16})/(?P<name>.*)", re.DOTALL)
# A task of one's own may keep a path as plain text. A token such as /think is none.
_LOOKS_LIKE_A_PATH = re.compile(r"~?/[^\s/]+/.*|[\w+:]+://\S*")


def without_paths(experiment: dict[str, Any], paths: Collection[str], salt: str) -> dict[str, Any]:
    """Returns the values with only the last name of each of these `paths`, and of any other but those on the hub.

    `salt` is text that is not published, without which a guess at the paths could be checked against the key.
    """
    whole = json.dumps(experiment)
    key = digest((salt + whole).encode())[:16]

    def public(text: str) -> str:
        is_path = (text in paths or _LOOKS_LIKE_A_PATH.fullmatch(text)) and not is_hub_data(Location(text))
        return without_secrets(f"withheld/{key}/{_last_name(text)}" if is_path else text)

    with contextlib.suppress(OSError):  # the export is whole without it
        _file_of(key).parent.mkdir(parents=True, exist_ok=True)
        _file_of(key).write_text(whole)
    return dict(_with_texts(experiment, public))


def with_known_paths(experiment: dict[str, Any]) -> dict[str, Any]:
    """Returns an export's experiment with its paths if this machine has them, and any other experiment as it is."""
    for value in nested_values(experiment):
        if isinstance(value, str) and (found := _WITHHELD.fullmatch(value)):
            with contextlib.suppress(OSError, ValueError):
                return dict(json.loads(_file_of(found["key"]).read_text()))
    return experiment


def is_withheld(path: Location) -> bool:
    """Tells whether a loaded experiment's path stands for one that was withheld."""
    return _WITHHELD.search(path.url) is not None


def with_names_for_paths(experiment: dict[str, Any]) -> dict[str, Any]:
    """Returns an export's experiment as people read it, with just the name of each withheld path."""
    return dict(_with_texts(experiment, lambda text: found["name"] if (found := _WITHHELD.fullmatch(text)) else text))


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _with_texts(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _last_name(path: str) -> str:
    """Returns the name of a file or folder. A bucket or a host is none, and neither is a URL's query."""
    _, is_url, rest = path.rpartition("://")
    inside = re.split(r"\?\w+=", rest)[0].partition("/")[2] if is_url else path
    return inside.rstrip("/").rpartition("/")[2] or "unnamed"


def _file_of(key: str) -> Path:
    return cache_root() / "exports" / f"{key}.json"
