"""Unpacks gzip, bzip2, xz and zstd files as a stream, and refuses decompression bombs."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from train_entry.data.reading import watch_for_changes
from train_entry.errors import InputError, first_line
from train_entry.storage import Location

FREE_BYTES = 32_000_000
MAX_RATIO = 200
"""A file may unpack to `FREE_BYTES` plus this many times its own size. Natural text unpacks to under ten times."""
MAX_WINDOW = 1 << 27
"""The most history, in bytes, that an xz or zstd stream may ask its reader to hold."""
CHUNK = 1 << 18

_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
# zstandard cannot limit the output of a call, and a kilobyte unpacks to at most 32 MB.
_ZSTD_PIECE = 1024


def check_unpacked_size(file: Location, unpacked: int, packed: int) -> None:
    """Raises `InputError` if `packed` bytes of the file give more than the limit allows."""
    if unpacked > FREE_BYTES + MAX_RATIO * packed:
        raise InputError(
            f"{file} unpacks to over the limit of {FREE_BYTES // 10**6} MB plus {MAX_RATIO} times its size, as a "
            "decompression bomb does. If the data is real, save it as text without compression."
        )


def read_chunks(file: Location) -> Iterator[bytes]:
    """Streams the content in chunks of up to `CHUNK` bytes. It is unpacked if its first bytes show a compression."""
    with watch_for_changes(file), file.open() as raw:
        unpacked, is_checked = 0, False
        for chunk in _unpacked(file, raw):
            unpacked += len(chunk)
            if not is_checked and unpacked > 2 * CHUNK + MAX_RATIO * raw.tell():
                # Unpacking alone reaches the limit at once, where parsing millions of tiny rows would take a minute.
                with file.open() as again:
                    for _ in _unpacked(file, again):
                        pass
                is_checked = True
            yield chunk


def _unpacked(file: Location, raw: IO[bytes]) -> Iterator[bytes]:
    start = raw.read(10)
    raw.seek(0)
    kind = next((kind for kind, magic in _MAGIC.items() if re.match(magic, start)), None)
    if kind is None:
        yield from iter(lambda: raw.read(CHUNK), b"")
        return
    size = 0
    try:
        for chunk in _decompressed(kind, raw):
            size += len(chunk)
            check_unpacked_size(file, size, raw.tell())
            yield chunk
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if "memory" in str(error).lower():
            raise InputError(
                f"{file}: the {kind} window is over the limit of {MAX_WINDOW >> 20} MiB. "
                "Compress the file again with the default options."
            ) from None
        raise InputError(
            f"{file}: the {kind} file is cut short or damaged ({first_line(error)}). Copy or download it again."
        ) from None


def _decompressed(kind: str, raw: IO[bytes]) -> Iterator[bytes]:
    if kind == "gzip":
        stream = gzip.GzipFile(fileobj=raw)
        yield from iter(lambda: stream.read(CHUNK), b"")
    elif kind == "bzip2":
        yield from _frames(raw, bz2.BZ2Decompressor, _drain, 1 << 13)
    elif kind == "xz":
        yield from _frames(raw, lambda: lzma.LZMADecompressor(memlimit=MAX_WINDOW + (1 << 20)), _drain, 1 << 13)
    else:
        import zstandard

        start_frame = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW).decompressobj
        try:
            yield from _frames(raw, start_frame, _drain_zstd, _ZSTD_PIECE)
        except zstandard.ZstdError as error:
            raise OSError(str(error)) from None


def _frames(
    raw: IO[bytes], start_frame: Callable[[], Any], unpack: Callable[[Any, bytes], Iterator[bytes]], piece_size: int
) -> Iterator[bytes]:
    """Yields the content of frames that follow each other.

    The libraries' own file objects end in silence at a damaged later frame (bz2, lzma) or a cut one (zstandard).
    """
    frame, piece = None, b""
    while piece := piece or raw.read(piece_size):
        if frame is None:
            if not (piece := piece.lstrip(b"\0")):  # padding
                continue
            frame = start_frame()
        yield from filter(None, unpack(frame, piece))
        frame, piece = (None, frame.unused_data) if frame.eof else (frame, b"")
    if frame is not None:
        raise EOFError("it ends inside a frame")


def _drain(frame: bz2.BZ2Decompressor | lzma.LZMADecompressor, piece: bytes) -> Iterator[bytes]:
    yield frame.decompress(piece, CHUNK)
    while not (frame.eof or frame.needs_input):
        yield frame.decompress(b"", CHUNK)


def _drain_zstd(frame: Any, piece: bytes) -> Iterator[bytes]:
    content = frame.decompress(piece)
    return (content[start : start + CHUNK] for start in range(0, len(content), CHUNK))
