"""Local copies of remote files, fetched once for all processes of a node."""

import hashlib
import os
from pathlib import Path

from train_entry.storage import Location
from train_entry.storage.reader import changed_while_read


def cache_root() -> Path:
    """Returns this machine's cache folder: `PODTRAIN_CACHE`, or else `podtrain` in the user's cache."""
    if chosen := os.environ.get("PODTRAIN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "podtrain"


def local_file(file: Location) -> Path:
    """Returns a local path with the file's content. A remote file is fetched into the cache."""
    return file.path if file.is_local else _fetch([file]) / file.name


def local_folder(folder: Location) -> Path:
    """Returns a local folder with the files that lie directly in `folder`. Remote ones go into the cache."""
    return folder.path if folder.is_local else _fetch(folder.files())


def _fetch(files: list[Location]) -> Path:
    """Returns a cache folder that holds the files. Its name is a hash of their names and versions."""
    from filelock import FileLock

    versions = {file: file.version() for file in files}
    key = hashlib.sha256(repr([(file.name, versions[file]) for file in files]).encode()).hexdigest()[:32]
    target = cache_root() / "files" / key
    target.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        for file in files:
            if not (target / file.name).exists():
                Location(str(target / file.name)).copy_from(file)
                if file.version() != versions[file]:  # the copy may have pieces of both versions
                    (target / file.name).unlink()
                    raise changed_while_read(file.url)
    return target
