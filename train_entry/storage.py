"""Files on any fsspec store: whole writes, retries, and errors that name the cause."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from train_entry.console import log
from train_entry.errors import InputError, StorageError, first_line, missing_extra

T = TypeVar("T")
Bytes = bytes | memoryview

CHUNK = 8 << 20
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure", "adl": "azure"}
_ABSENT = (FileNotFoundError, NotADirectoryError)
_BAD_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"}


@dataclass
class Patience:
    """How long this process retries a remote store. A person is told soon; a running job rides out outages."""

    seconds: float = 5.0

    def ride_out_outages(self) -> None:
        self.seconds = 900.0


patience = Patience()
_on_failure: ContextVar[Callable[[], None]] = ContextVar("on_failure", default=lambda: None)


@contextlib.contextmanager
def watching_failures(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back at each request of this thread that fails, whether or not it is then retried."""
    token = _on_failure.set(callback)
    try:
        yield
    finally:
        _on_failure.reset(token)


@dataclass(frozen=True)
class Location:
    """A file or folder: an absolute local path, or a URL."""

    url: str
    endpoint: str | None = field(default=None, compare=False)

    @staticmethod
    def parse(text: str | os.PathLike[str], endpoint: str | None = None, base: Location | None = None) -> Location:
        """`text` as a user wrote it. A relative path lies in `base`, or else in the working directory."""
        text = os.fspath(text).removeprefix("file://")
        if "://" in text:
            return Location(text.rstrip("/"), endpoint)
        path = Path(text).expanduser()
        if base is None or path.is_absolute():
            return Location(_normalised(path.absolute()), endpoint)
        if base.is_local:
            return Location(_normalised(base.path / path), endpoint)
        scheme, rest = base.url.split("://", 1)
        return Location(f"{scheme}://{posixpath.normpath(f'{rest}/{text}')}", endpoint)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.url.rstrip('/')}/{name}", self.endpoint)

    def suffixed(self, suffix: str) -> Location:
        return Location(self.url + suffix, self.endpoint)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def path(self) -> Path:
        """The local path. Only for a location that `is_local`."""
        return Path(self.url)

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def parent(self) -> Location:
        return Location(posixpath.dirname(self.url), self.endpoint)

    def kind(self) -> str | None:
        """`file`, `directory`, or None when there is nothing."""
        try:
            return self._call(
                "read", lambda fs: str(fs.info(os.path.realpath(self.url) if self.is_local else self.url)["type"])
            )
        except _ABSENT:
            return None

    def exists(self) -> bool:
        return self.kind() is not None

    def size(self) -> int:
        return self._call("read", lambda fs: int(fs.size(self.url)))

    def version(self) -> str:
        """Changes when the file does, and is found without reading it."""
        return self._call("read", lambda fs: str(fs.ukey(self.url)))

    def names(self) -> list[str]:
        """What lies directly in this folder, sorted. A missing folder is empty."""

        def listing(fs: Any) -> list[str]:
            if self.is_local:  # fsspec examines each entry, and fails on one that has just been removed
                return [entry.name for entry in self.path.iterdir()]
            own = self.url.split("://")[1].strip("/")
            return [posixpath.basename(p.rstrip("/")) for p in fs.ls(self.url, detail=False) if p.strip("/") != own]

        try:
            return sorted(self._call("list", listing))
        except _ABSENT:
            return []

    def files(self) -> list[Location]:
        """The files directly in this folder, hidden ones aside."""
        return [self / name for name in self.names() if name[0] != "." and (self / name).kind() == "file"]

    def glob(self) -> list[Location]:
        """The files that this pattern matches, sorted. A file that has the very name wins."""
        if not any(mark in self.url for mark in "*?[") or self.exists():
            return [self]
        found = self._call("list", lambda fs: fs.glob(self.url, detail=True))
        prefix = "" if self.is_local else self.url.split("://")[0] + "://"
        paths = [path for path, info in found.items() if info["type"] != "directory"]
        return [Location(path if "://" in path else prefix + path, self.endpoint) for path in sorted(paths)]

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        return self._call("read", lambda fs: bytes(fs.cat_file(self.url, start=start, end=end)))

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except _ABSENT:
            return None

    def chunks(self) -> Iterator[bytes]:
        """The content in pieces, each retried alone."""
        if self.is_local:
            with self.open() as file:
                yield from iter(lambda: file.read(CHUNK), b"")
        else:
            size = self.size()
            for start in range(0, size, CHUNK):
                yield self.read(start, min(start + CHUNK, size))

    def open(self) -> IO[bytes]:
        return self._call("read", lambda fs: self.path.open("rb") if self.is_local else fs.open(self.url, "rb"))

    def write(self, content: Bytes | str) -> None:
        """Readers see the old content or all of the new, never a part."""
        view = memoryview(content.encode() if isinstance(content, str) else content)
        self._write(lambda: (view[start : start + CHUNK] for start in range(0, len(view), CHUNK)))

    def copy_from(self, source: Location) -> None:
        self._write(source.chunks)

    def remove(self) -> None:
        with contextlib.suppress(*_ABSENT):
            self._call("remove", lambda fs: fs.rm_file(self.url))

    def remove_if_empty(self) -> None:
        """Object stores have no folders to remove."""
        if self.is_local:
            with contextlib.suppress(OSError):
                self.path.rmdir()

    def _write(self, pieces: Callable[[], Iterable[Bytes]]) -> None:
        try:
            self._call("write", lambda fs: self._write_local(pieces()) if self.is_local else self._upload(fs, pieces()))
        except (*_ABSENT, FileExistsError) as error:
            cause = "a file stands where a folder should be" if self.is_local else "the bucket does not exist"
            raise InputError(f"Cannot write {self}: {cause} ({first_line(error)}).") from error

    def _write_local(self, pieces: Iterable[Bytes]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(f"{self.name}.{secrets.token_hex(4)}.tmp")
        try:
            with partial.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def _upload(self, fs: Any, pieces: Iterable[Bytes]) -> None:
        # Not a `with` block: that would publish the short object when a piece fails.
        file = fs.open(self.url, "wb", block_size=2 * CHUNK)
        try:
            for piece in pieces:
                file.write(piece)
            file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            with contextlib.suppress(AttributeError):
                file.closed = True
            raise

    def _filesystem(self) -> Any:
        import fsspec  # here, so that verbs that touch no file start quickly

        protocol = "file" if self.is_local else self.url.split("://")[0]
        options: dict[str, Any] = {"use_listings_cache": False}
        if protocol in ("s3", "s3a"):
            limits = {"connect_timeout": 5, "read_timeout": 30, "retries": {"total_max_attempts": 1}}
            options |= {"endpoint_url": self.endpoint, "config_kwargs": limits}
        try:
            fs = fsspec.core.url_to_fs(self.url, **options)[0] if protocol != "file" else fsspec.filesystem("file")
        except ImportError as error:
            if protocol in _EXTRAS:
                raise missing_extra(self.url, _EXTRAS[protocol]) from error
            raise InputError(f"Cannot open {self}: {first_line(error)}") from error
        except ValueError as error:
            raise InputError(f"Cannot open {self}: {first_line(error)}") from error
        if (loop := getattr(fs, "loop", None)) and loop.get_exception_handler() is None:
            loop.set_exception_handler(_unless_disconnected)
        return fs

    def _call(self, verb: str, action: Callable[[Any], T]) -> T:
        fs = self._filesystem()
        started, delay = time.monotonic(), 0.25
        while True:
            try:
                return action(fs)
            except (*_ABSENT, FileExistsError, InputError, StorageError):
                raise
            except Exception as error:
                _on_failure.get()()
                self._raise_if_lasting(verb, error)
                if time.monotonic() - started + delay > patience.seconds:
                    raise StorageError(
                        f"Cannot {verb} {self}: {first_line(error)}. Check the store and storage.endpoint_url."
                    ) from error
                if delay == 2:
                    log.warning("Cannot %s %s (%s); retrying.", verb, self, first_line(error))
                time.sleep(delay)
                delay = min(delay * 2, 5)

    def _raise_if_lasting(self, verb: str, error: Exception) -> None:
        problem = f"Cannot {verb} {self}"
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(f"{problem}: the disk is full. Free some space, then start the run again.") from error
        if not self.is_local and (isinstance(error, PermissionError) or type(error).__name__ in _BAD_CREDENTIALS):
            raise InputError(
                f"{problem}: {first_line(error)}. Check the store's credentials in the environment "
                "(for S3, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; pods get them through cluster.secrets)."
            ) from error
        if isinstance(error, PermissionError | IsADirectoryError) or getattr(error, "errno", None) == errno.EROFS:
            raise InputError(f"{problem}: {getattr(error, 'strerror', None) or first_line(error)}.") from error
        if type(error).__name__ == "ParamValidationError" or isinstance(error, ValueError | NotImplementedError):
            raise InputError(
                f"{problem}: {' '.join(str(error).split())[:200] or 'the store cannot do that'}"
            ) from error
        if self.is_local:
            raise StorageError(f"{problem}: {first_line(error)}") from error


def _unless_disconnected(loop: Any, context: dict[str, Any]) -> None:
    """When a connection drops, aiohttp may leave a failed task to be logged. The request itself fails too."""
    if not isinstance(context.get("exception"), OSError):
        loop.default_exception_handler(context)


def _normalised(path: Path) -> str:
    # `link/..` is the parent of the link's target, so only the file system can remove those dots.
    return (
        os.path.realpath(path.parent) + f"/{path.name}"
        if ".." in path.parts[:-1] and path.name != ".."
        else os.path.normpath(path)
    )
