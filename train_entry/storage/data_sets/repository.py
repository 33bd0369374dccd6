"""The files of a data set, by their relative names, whether they lie in a folder or on the hub."""

from functools import cached_property

from train_entry.errors import InputError
from train_entry.storage import Location
from train_entry.storage.data_sets.address import DataLocation, HubAddress
from train_entry.storage.hub import HubRepo

_POINTER = b"version https://git-lfs.github.com/spec/"


class Folder:
    """A data set's folder on a disk or in a store."""

    def __init__(self, root: Location) -> None:
        self.root = root.as_literal()

    @cached_property
    def names(self) -> list[str]:
        """The sorted relative paths of the files."""
        return sorted(self.root.walk())

    def has(self, name: str) -> bool:
        return (self.root / name).kind() == "file"

    def files(self, names: list[str]) -> list[Location]:
        """Returns where the files can be read."""
        files = [(self.root / name).as_literal() for name in names]
        for file in files:
            if not file.exists():
                raise InputError(f"{file} does not exist, and its data set needs it. Copy the whole folder.")
            check_is_no_pointer(file)
        return files


class HubSnapshot:
    """One commit of a repository on the hub: the pinned one, or else the one that the address names now."""

    def __init__(self, location: Location, address: HubAddress) -> None:
        self.root, self.address = Location(address.repository), address
        self._repo = HubRepo(address.name)
        pinned = location.commit if isinstance(location, DataLocation) else None
        self.commit = pinned or self._repo.commit(address.revision)

    @cached_property
    def names(self) -> list[str]:
        return self._repo.once_a_node(self.commit, lambda: self._repo.listing(self.commit))

    def has(self, name: str) -> bool:
        return name in self.names

    def files(self, names: list[str]) -> list[Location]:
        folder = self.fetch(names)
        return [(folder / name).as_literal() for name in names]

    def fetch(self, names: list[str]) -> Location:
        """Returns the commit's folder in the hub's cache, once it holds these files."""
        folder = self._repo.once_a_node(self.commit, lambda: self._repo.download(self.commit, names))
        return Location(str(folder.absolute())).as_literal()


Repository = Folder | HubSnapshot
"""The files of a data set. Both kinds have `names`, `has` and `files`, and a `root` that names them in messages."""


def check_is_no_pointer(file: Location) -> None:
    """Refuses the short text that Git leaves in place of a large file when Git LFS is not installed."""
    if len(_POINTER) < file.size() < 1024 and file.read(0, len(_POINTER)) == _POINTER:
        raise InputError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
