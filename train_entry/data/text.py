"""Reads lines of text from a file as people save it: compressed or not, in any common encoding, with any line ends."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from typing import IO

from train_entry.console import log
from train_entry.errors import InputError, first_line
from train_entry.storage import Location

MAX_ROW_CHARACTERS = 8_000_000

_CHUNK = 1 << 20
_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
]
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"PAR1\x15": "a Parquet file",
}
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding in data.encoding (such as cp1252, cp1251 or utf-16)."


def extension(file: Location) -> str:
    """Returns the file's extension in lower case, without its dot and without a final `.gz`."""
    return file.name.lower().removesuffix(".gz").rpartition(".")[2]


def read_lines(file: Location, encoding: str | None = None) -> Iterator[str]:
    """Streams the lines, without their ends. Only CR, LF and CRLF end a line."""
    decoder = _Decoder(file, encoding)
    count, rest = 0, ""
    for chunk in _chunks(file):
        text = rest + decoder.decode(chunk, line=count + 1)
        held = "\r" if chunk and text.endswith("\r") else ""  # its LF may start the next chunk
        if "\r" in text:
            text = re.sub(r"\r*\n|\r", "\n", text.removesuffix(held))
        *lines, rest = text.split("\n")
        rest += held
        if len(lines[0] if lines else rest) > MAX_ROW_CHARACTERS:
            raise InputError(f"{file}:{count + 1}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters.")
        for line in lines:
            count += 1
            yield line.removeprefix("\ufeff")  # files that were joined end to end have a BOM on later lines too
    if rest := rest.removeprefix("\ufeff").removesuffix("\x1a"):
        yield rest


def _chunks(file: Location) -> Iterator[bytes]:
    """Yields the file's content, decompressed, and then one empty chunk to mark the end."""
    with file.open() as raw:
        compressed = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        stream: IO[bytes] | gzip.GzipFile = gzip.GzipFile(fileobj=raw) if compressed else raw
        try:
            yield from iter(lambda: stream.read(_CHUNK), b"")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{file}: the gzip file is cut short or damaged ({first_line(error)}).") from None
    yield b""


class _Decoder:
    """An incremental text decoder that detects the encoding at the first bytes that are not ASCII."""

    def __init__(self, file: Location, encoding: str | None) -> None:
        self.file = file
        self.encoding = encoding
        self.decoder: codecs.IncrementalDecoder | None = None
        self.at_start = True

    def decode(self, chunk: bytes, line: int) -> str:
        if self.at_start:
            self.at_start = False
            self.encoding = self._encoding_from_start(chunk)
        if self.encoding is None and not chunk.isascii():
            self.encoding = self._guess_encoding(chunk)
        if self.encoding and self.decoder is None:
            try:
                self.decoder = codecs.getincrementaldecoder(self.encoding)()
            except LookupError:
                raise InputError(f"There is no encoding {self.encoding!r}. {_NAME_THE_ENCODING}") from None
        try:
            text = self.decoder.decode(chunk, final=not chunk) if self.decoder else chunk.decode()
        except UnicodeError as error:
            line += chunk.count(b"\n", 0, getattr(error, "start", 0))
            raise InputError(f"{self.file}:{line}: this is not {self.encoding} text. {_NAME_THE_ENCODING}") from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{self.file}:{line}: a NUL byte; this is not text, or is damaged. {_NAME_THE_ENCODING}")
        return text

    def _encoding_from_start(self, chunk: bytes) -> str | None:
        for magic, what in _NOT_TEXT.items():
            if chunk.startswith(magic):
                raise InputError(f"{self.file} is {what}. Save it as text; gzip is the only compression that is read.")
        for bom, encoding in _BOMS:
            if chunk.startswith(bom):
                return encoding
        head = chunk[:2000]
        for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
            if self.encoding in (None, "utf-16") and high_bytes.count(0) > len(head) / 4:
                return encoding
        return self.encoding

    def _guess_encoding(self, chunk: bytes) -> str:
        try:
            codecs.getincrementaldecoder("utf-8")().decode(chunk)
        except UnicodeDecodeError:
            # Western text has its accents singly among ASCII letters. Long runs are another script, and
            # valid UTF-8 beside invalid is a damaged or mixed file: neither can be read without being told.
            is_western = not re.search(rb"[\xc0-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[a-z][\xb1\xb3\xb9\xbf][a-z]", chunk)
            if is_western and chunk.decode("utf-8", "ignore").isascii():
                log.warning("%s is not UTF-8, and is read as Windows-1252. If wrong, set data.encoding.", self.file)
                return "cp1252"
        return "utf-8"
