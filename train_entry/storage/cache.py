"""Local copies of remote files, and digests of large ones, made once for all processes of a node."""

import os
import time
from pathlib import Path

from train_entry.storage import Location
from train_entry.storage.reader import changed_while_read
from train_entry.storage.records import digest, file_digest

_REMEMBERED_ABOVE = 8 << 20
_SETTLED_SECONDS = 3
_VERSIONED_STORES = ("s3", "gs:", "gcs:", "az:", "abfs")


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


def remembered_digest(file: Location) -> str:
    """Returns the SHA-256 of all a file's bytes. A large or remote file is read once a node, until it changes."""
    from filelock import FileLock

    # A web server need not tell one version from the next, and a disk's clock may not show two writes in one tick.
    stat = file.path.stat() if file.is_local else None
    is_fresh_or_small = stat and (time.time() - stat.st_ctime < _SETTLED_SECONDS or stat.st_size < _REMEMBERED_ABOVE)
    if is_fresh_or_small or not (stat or file.url.startswith(_VERSIONED_STORES)):
        return file_digest(file)
    version = file.version()
    memo = cache_root() / "digests" / digest(f"{file.url} {version}".encode())[:32]
    try:
        memo.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(memo.with_suffix(".lock")):
            found, _, checksum = (memo.read_text(errors="replace") if memo.exists() else "").partition(" ")
            if checksum != digest(found.encode()):
                found = file_digest(file)
                if file.version() == version:
                    memo.write_text(f"{found} {digest(found.encode())}")
            return found
    except OSError:  # this machine has no cache that can be written
        return file_digest(file)


def _fetch(files: list[Location]) -> Path:
    """Returns a cache folder that holds the files. Its name is a hash of their names and versions."""
    from filelock import FileLock

    versions = {file: file.version() for file in files}
    key = digest(repr([(file.name, versions[file]) for file in files]).encode())[:32]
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
