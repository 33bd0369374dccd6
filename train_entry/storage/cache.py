"""Local copies of remote files, and digests of large ones, made once for all processes of a node."""

import contextlib
import os
import time
from pathlib import Path

from train_entry.errors import InputError
from train_entry.storage import Location
from train_entry.storage.reader import changed_while_read
from train_entry.storage.records import digest, file_digest

_REMEMBERED_ABOVE = 8 << 20
_SHARED_ABOVE = 64 << 20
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


def remembered_digest(file: Location, shared: Location | None = None) -> str:
    """Returns the SHA-256 of all a file's bytes. A large or remote file is read once a node, until it changes.

    It is not read at all if another machine has left its digest in the cache `shared`, through `share_digest`.
    """
    from filelock import FileLock

    version = _trusted_version(file)
    if version is None:
        return file_digest(file)
    name = _memo_name(file, version)

    def look_up_or_hash() -> str:
        found = _read_memo(shared / name) if shared and file.size() > _SHARED_ABOVE else None
        return found or file_digest(file)

    memo = cache_root() / name
    try:
        memo.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(memo.with_suffix(".lock")):
            if not (found := _read_memo(_as_location(memo))):
                found = look_up_or_hash()
                if file.version() == version:
                    memo.write_text(_memo_text(found))
            return found
    except OSError:  # this machine has no cache that can be written
        return look_up_or_hash()


def share_digest(file: Location, shared: Location) -> None:
    """Copies what this machine remembers of a very large file's digest to a cache that other machines read."""
    if file.size() > _SHARED_ABOVE and (version := _trusted_version(file)):
        name = _memo_name(file, version)
        if (found := _read_memo(_as_location(cache_root() / name))) and _read_memo(shared / name) != found:
            with contextlib.suppress(InputError):  # the cache may be read-only
                (shared / name).write(_memo_text(found))


def _trusted_version(file: Location) -> str | None:
    """Returns a text that changes whenever the file does, or None if the file is to be hashed each time."""
    # A web server need not tell one version from the next, and a disk's clock may not show two writes in one tick.
    if not file.is_local:
        return file.version() if file.url.startswith(_VERSIONED_STORES) else None
    stat = file.path.stat()
    is_fresh_or_small = time.time() - stat.st_ctime < _SETTLED_SECONDS or stat.st_size < _REMEMBERED_ABOVE
    return None if is_fresh_or_small else file.version()


def _memo_name(file: Location, version: str) -> str:
    return "digests/" + digest(f"{file.url} {version}".encode())[:32]


def _memo_text(found: str) -> str:
    return f"{found} {digest(found.encode())}"


def _read_memo(memo: Location) -> str | None:
    """Returns the digest in a memo, or None if that is absent, damaged or out of reach."""
    try:
        text = (memo.read_if_present() or b"").decode(errors="replace")
    except InputError:
        return None
    found = text.partition(" ")[0]
    return found if text == _memo_text(found) else None


def _as_location(path: Path) -> Location:
    return Location(str(path.absolute()))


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
