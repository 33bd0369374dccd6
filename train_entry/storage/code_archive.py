"""Makes the user's code importable, from a folder of modules or from the archive that `submit` packed of one."""

import io
import os
import sys
import tarfile
from pathlib import Path

from train_entry.errors import InputError, first_line
from train_entry.storage import Location
from train_entry.storage.cache import cache_root
from train_entry.storage.records import digest
from train_entry.storage.scratch import scratch_folder

SUFFIX = ".tar.gz"
MAX_BYTES = 50_000_000

_CODE_PATH_VARIABLE = "PODTRAIN_CODE_PATH"


def archive_name(content: bytes) -> str:
    """Returns the file name of an archive, which is a hash of its content."""
    return digest(content)[:32] + SUFFIX


def make_importable(code: Location, first: bool) -> None:
    """Adds a folder or archive to `sys.path`, and records it for the processes that this one starts.

    With `first` its modules win over installed packages; without it, they lose.
    """
    folder = str(_unpacked(code)) if code.name.endswith(SUFFIX) else code.url
    if not Path(folder).is_dir():
        raise InputError(f"cluster.code: {code} is not a folder on this machine.")
    if folder not in sys.path:
        sys.path.insert(0 if first else len(sys.path), folder)
    inherited = os.environ.get(_CODE_PATH_VARIABLE, "").split(os.pathsep)
    if folder not in inherited:
        os.environ[_CODE_PATH_VARIABLE] = os.pathsep.join(filter(None, [*inherited, folder]))


def make_own_code_importable(code: Location | None, base: Location | None) -> None:
    """Puts `cluster.code` before the installed packages, and `base` and the working directory after them."""
    if code:
        make_importable(code, first=True)
    for folder in [base, *inherited_folders(), Location.parse(".")]:
        if folder and folder.is_local and folder.path.is_dir():
            make_importable(folder, first=False)


def inherited_folders() -> list[Location]:
    """Returns the folders that `make_importable` recorded, in this process or in one that started it."""
    return [Location(folder) for folder in os.environ.get(_CODE_PATH_VARIABLE, "").split(os.pathsep) if folder]


def _unpacked(archive: Location) -> Path:
    """Returns the archive's folder in the cache. On first use, the archive is checked and unpacked there."""
    target = cache_root() / "code" / archive.name.removesuffix(SUFFIX)
    if target.is_dir():
        return target
    content = archive.read_if_present()
    if content is None or archive_name(content) != archive.name:
        raise InputError(f"cluster.code: {archive} is missing, or is not what `submit` stored. Submit again.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(target.parent) as scratch:
        unpacked, size = scratch / "code", 0
        unpacked.mkdir()
        try:
            with tarfile.open(fileobj=io.BytesIO(content)) as members:
                for member in members:
                    size += member.size
                    if not member.isfile() or size > MAX_BYTES:
                        raise tarfile.TarError(f"{member.name!r} is not a plain file, or is past the size limit")
                    members.extract(member, unpacked, filter="data")
        except tarfile.TarError as error:
            raise InputError(f"cluster.code: cannot unpack {archive}: {first_line(error)}.") from None
        try:
            unpacked.rename(target)
        except OSError:
            if not target.is_dir():  # else another process was quicker
                raise
    return target
