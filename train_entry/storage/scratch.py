"""Local folders for libraries to write into. Temporary ones do not pile up when their processes are killed."""

import contextlib
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_LOCK_NAME = re.compile(r"\.podtrain-[0-9a-f]{12}\.lock")


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yields a new private folder in `parent`, or else in the system's temporary folder, and then removes it.

    Its process holds a lock beside it. A folder whose lock is free was left by a killed process, and is removed here.
    """
    from filelock import FileLock

    parent = parent or Path(tempfile.gettempdir())
    _remove_abandoned(parent)
    folder = parent / f".podtrain-{secrets.token_hex(6)}"
    with FileLock(f"{folder}.lock", thread_local=False):
        folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            _remove(folder)


def give_usual_mode(folder: Path, like: Path) -> None:
    """Gives every file in `folder` the mode of `like`, a new file. safetensors makes its own for their owner alone."""
    for file in folder.rglob("*"):
        if file.is_file() and not file.is_symlink():
            shutil.copymode(like, file)


def _remove_abandoned(parent: Path) -> None:
    from filelock import FileLock

    for lock in parent.glob(".podtrain-*.lock"):
        folder = lock.with_suffix("")
        # A folder is made only once its lock is held. One that is in use, or is another user's, raises an OSError.
        if _LOCK_NAME.fullmatch(lock.name) and folder.is_dir():
            with contextlib.suppress(OSError), FileLock(lock, blocking=False):
                _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    Path(f"{folder}.lock").unlink(missing_ok=True)
