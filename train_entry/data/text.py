"""Reads lines of text from a file as people save it: compressed or not, in any common encoding, with any line ends."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from train_entry.data.compression import CHUNK, read_chunks
from train_entry.data.reading import warn
from train_entry.errors import InputError, quoted
from train_entry.storage import Location

MAX_ROW_CHARACTERS = 8_000_000

_LOOK_AHEAD_CHARACTERS = 1_000_000
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook, and not text. Unpack it, or save it as text",
    b"\xd0\xcf\x11\xe0": "an old (.xls) or encrypted Excel workbook. Save it as .xlsx without a password, or as CSV",
    b"PAR1\x15": "a Parquet file, and not text. If it is compressed as a whole, unpack it",
    b"ARROW1\0\0": "an Arrow file, and not text. If it is compressed as a whole, unpack it",
    b"FEA1\0": "a Feather file of version 1. Save it as version 2, or as Parquet",
}
# charset-normalizer's default of 0.2 calls Finnish or French a mess, for their many accents.
_WESTERN_MESS = 0.5
_WIDE_MESS = 2.0
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding in data.encoding (such as cp1252, cp1251 or utf-16)."

# A decoding error has no line number. So bad bytes become a lone surrogate, which no text holds, and are found later.
_UNDECODABLE = "\udfff"
_MARK_ERRORS = "podtrain.mark"


def _mark(error: Any) -> tuple[str, int]:
    return _UNDECODABLE, error.end


codecs.register_error(_MARK_ERRORS, _mark)


def extension(file: Location) -> str:
    """Returns the file's extension in lower case, without its dot and without that of a compression."""
    return re.sub(r"\.(gz|bz2|xz|zstd?)$", "", file.name.lower()).rpartition(".")[2]


def row_too_long(file: object, line: int) -> InputError:
    """Returns the error for a row of over `MAX_ROW_CHARACTERS`."""
    return InputError(f"{file}:{line}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it.")


def read_lines(file: Location, encoding: str | None = None) -> Iterator[str]:
    """Streams the lines, without their ends. Only CR, LF and CRLF end a line."""
    return itertools.chain.from_iterable(read_line_batches(file, encoding))


def first_lines(file: Location, encoding: str | None, count: int) -> list[str]:
    """Returns up to `count` lines from the start, or fewer if they are long, for detecting a format."""
    lines: list[str] = []
    size = 0
    for batch in read_line_batches(file, encoding, quiet=True):
        lines += batch[: count - len(lines)]
        size += sum(map(len, batch))
        if len(lines) == count or size > _LOOK_AHEAD_CHARACTERS:
            break
    return lines


def read_line_batches(file: Location, encoding: str | None, quiet: bool = False) -> Iterator[list[str]]:
    """Streams the lines in lists, so that callers can pay for a check once a list and not once a line."""
    count, rest = 0, ""
    for text in read_text(file, encoding, quiet):
        text = rest + text
        lines = text.split("\n")
        if len(lines[0]) > MAX_ROW_CHARACTERS:
            raise row_too_long(file, count + 1)
        rest = lines.pop()
        count += len(lines)
        if "\ufeff" in text:  # files that were joined end to end have a BOM on later lines too
            lines = [line.removeprefix("\ufeff") for line in lines]
        yield lines
    if rest := rest.removeprefix("\ufeff").removesuffix("\x1a"):
        yield [rest]


def read_text(file: Location, encoding: str | None, quiet: bool = False) -> Iterator[str]:
    """Streams the text in pieces, with LF for every line end. A pass that only looks ahead is `quiet`."""
    line, held = 1, ""
    must_warn = not quiet and encoding is None
    for piece, read_as in itertools.chain(_decoded(file, encoding), [("", "")]):
        text, held = held + piece, ""
        if "\r" in text:
            if piece and text.endswith("\r"):  # its LF may start the next piece
                cut = -2 if text.endswith("\r\r") else -1
                text, held = text[:cut], text[cut:]
            if "\r\r\n" in text:  # CRLF that was written through a text-mode file on Windows
                text = re.sub(r"\r{2,8}\n", "\n", text)
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        for mark, problem in (
            (_UNDECODABLE, f"this is not {read_as} text"),
            ("\0", "a NUL byte; this is not text, or is damaged"),
        ):
            if mark in text:
                line += text.count("\n", 0, text.index(mark))
                raise InputError(f"{file}:{line}: {problem}. {_NAME_THE_ENCODING}")
        if must_warn and read_as == "cp1252" and not text.isascii():
            must_warn = False
            _warn_of_windows_text(file, line, text)
        line += text.count("\n")
        yield text


def _warn_of_windows_text(file: Location, first_number: int, text: str) -> None:
    number, line = next(pair for pair in enumerate(text.split("\n"), first_number) if not pair[1].isascii())
    position = next(position for position, character in enumerate(line) if not character.isascii())
    warn(
        f"{file} is not UTF-8, and is read as Windows-1252. Line {number} then has "
        f"{quoted(line[max(position - 40, 0) :])}. If wrong, set data.encoding."
    )


class _ChunkStream(io.RawIOBase):
    """A binary file that reads from an iterator of chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _decoded(file: Location, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Yields pieces of the text, none of them empty, each with the encoding that it was read in."""
    stream = io.BufferedReader(_ChunkStream(read_chunks(file)), CHUNK)
    chunk = stream.read(CHUNK)
    for magic, what in _NOT_TEXT.items():
        if chunk.startswith(magic):
            raise InputError(f"{file} is {what}.")
    if bom := next(filter(chunk.startswith, _BOMS), None):
        encoding = _BOMS[bom]
    elif encoding in (None, "utf-16") and b"\0" in chunk:
        # The chunk may end between the halves of a surrogate pair.
        whole = len(chunk) - len(chunk) % 2
        while whole and re.search(rb"[\xd8-\xdb]", chunk[whole - 2 : whole]):
            whole -= 2
        encoding = _detect_encoding(chunk[:whole], ["utf_8", "utf_16_le", "utf_16_be"], _WIDE_MESS)
    elif encoding is None:
        while chunk and chunk.isascii():
            yield chunk.decode("ascii"), "ascii"
            chunk = stream.read(CHUNK)
        chunk += stream.readline(CHUNK)
        encoding = "utf-8" if _is_utf8(chunk) else _detect_encoding(chunk, ["cp1252"], _WESTERN_MESS)
    rest = _ChunkStream(itertools.chain([chunk], iter(lambda: stream.read(CHUNK), b"")))
    try:
        text = io.TextIOWrapper(io.BufferedReader(rest, CHUNK), encoding, _MARK_ERRORS, newline="")
        while piece := text.read(CHUNK):
            yield piece, encoding
    except LookupError:
        raise InputError(f"There is no encoding {encoding!r}. {_NAME_THE_ENCODING}") from None
    except UnicodeError:
        raise InputError(f"{file}:1: this is not {encoding} text. {_NAME_THE_ENCODING}") from None


def _is_utf8(chunk: bytes) -> bool:
    # charset-normalizer ranks by how tidy a text looks, and so prefers other encodings for valid UTF-8 such as "£5,1".
    try:
        codecs.utf_8_decode(chunk, "strict", len(chunk) < CHUNK)
    except UnicodeDecodeError:
        return False
    return True


def _detect_encoding(sample: bytes, candidates: list[str], threshold: float) -> str:
    """Returns charset-normalizer's choice. If it has none, reading as UTF-8 shows the line to complain about."""
    import charset_normalizer

    match = charset_normalizer.from_bytes(
        sample, threshold=threshold, cp_isolation=candidates, preemptive_behaviour=False
    ).best()
    return codecs.lookup(match.encoding).name if match else "utf-8"
