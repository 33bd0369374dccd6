"""How a data set, and a part of one, is named. Nothing here reads a file or makes a request."""

import glob
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from train_entry.errors import InputError
from train_entry.storage import Location

_HUB = "hf://datasets/"
_HUB_ADDRESS = re.compile(
    r"(?P<name>[\w.-]+(/[\w.-]+)?+)"
    r"(@(?P<revision>refs/(convert|pr)/\w+|[^/#]+))?"
    r"(/(?P<path>[^#]*))?"
    r"(#(?P<choice>.*))?"
)


@dataclass(frozen=True)
class DataLocation(Location):
    """The location of data, with what its text leaves open if it names a data set."""

    split: str | None = field(default=None, compare=False, repr=False)
    """The key that holds it (train, val or test), which picks the split unless the text names one."""
    commit: str | None = field(default=None, compare=False, repr=False)
    """The commit that a run has pinned for a data set on the hub."""


@dataclass(frozen=True)
class HubAddress:
    """The parts of `hf://datasets/name[@revision][/path][#choice]`."""

    name: str
    revision: str | None
    path: str
    choice: str

    @staticmethod
    def of(location: Location) -> "HubAddress | None":
        """Returns the parts of a location, or None if it is not a data set on the hub."""
        if not is_hub_data(location):
            return None
        match = _HUB_ADDRESS.fullmatch(location.url.removeprefix(_HUB))
        if match is None:
            raise InputError(f"{location}: write {_HUB}owner/name, and after it any of @revision, /path and #split.")
        revision = unquote(match["revision"]) if match["revision"] else None
        return HubAddress(match["name"], revision, (match["path"] or "").strip("/"), match["choice"] or "")

    @property
    def repository(self) -> str:
        """The name and the revision as a URL, under which a run stores the commit."""
        return _HUB + self.name + (f"@{self.revision}" if self.revision else "")


def is_hub_data(location: Location) -> bool:
    """Returns whether the location lies in a data set's repository on the Hugging Face hub."""
    return location.url.startswith(_HUB)


def folder_and_choice(location: Location) -> tuple[Location, str]:
    """Splits `folder#choice` at its last `#`. Without one, or in a glob, the choice is empty."""
    folder, mark, choice = location.url.rpartition("#")
    if not mark or glob.has_magic(choice):
        return location, ""
    return Location(folder.removesuffix("/.").rstrip("/"), location.endpoint), choice
