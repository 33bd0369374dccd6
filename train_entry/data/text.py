"""Streams the text of a file, which may be compressed and may have any line ends."""

import codecs
import contextlib
import itertools
import re
from collections.abc import Iterator

from train_entry.data.compression import read_chunks
from train_entry.data.reading import reads_leniently, warn
from train_entry.errors import InputError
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
_NAME_THE_ENCODING = (
    "Save it as UTF-8, or name its encoding in data.encoding "
    "(such as cp1251, utf-16-le, or cp1252, which Excel on Windows writes for Western languages)."
)

# A decoding error has no line number. So bad bytes become a lone surrogate, which no text holds, and are found later.
_UNDECODABLE = "\udfff"
_MARK_ERRORS = "podtrain.mark"
codecs.register_error(_MARK_ERRORS, lambda error: (_UNDECODABLE, error.end))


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
    """Streams the text in pieces, with LF for every line end. A pass that only looks ahead is `quiet`.

    The encoding is that of the byte order mark, or else `encoding`, or else UTF-8. Only `data.lenient` allows a
    guess, because detectors confuse the Latin code pages with each other, and now and then with UTF-8.
    """
    chunks = read_chunks(file)
    start = next(chunks, b"")
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InputError(f"{file} is {what}.")
    bom = next(filter(start.startswith, _BOMS), None)
    named = _BOMS[bom] if bom else encoding
    encoding, chunks = _codec_name(named or "utf-8"), itertools.chain([start], chunks)
    if named is None and reads_leniently():
        pieces = _utf8_or_windows_text(file, chunks, quiet)
    else:
        pieces = codecs.iterdecode(chunks, encoding, _MARK_ERRORS)
    line, must_check = 1, not quiet and not encoding.startswith("utf")
    try:
        for text in _with_line_feeds(pieces):
            _check_is_text(file, line, text, encoding)
            if must_check and not text.isascii():
                must_check = False
                _warn_if_utf8(file, text, encoding)
            line += text.count("\n")
            yield text
    except UnicodeError:  # utf-16 and utf-32 need a byte order mark
        raise InputError(f"{file}:1: this is not {encoding} text. {_NAME_THE_ENCODING}") from None


def _codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)  # unlike `lookup`, this refuses codecs such as base64
    except LookupError:
        raise InputError(f"There is no encoding {encoding!r}. {_NAME_THE_ENCODING}") from None
    return codecs.lookup(encoding).name


def _utf8_or_windows_text(file: Location, chunks: Iterator[bytes], quiet: bool) -> Iterator[str]:
    """Decodes for `data.lenient`: as Windows-1252, if the first chunk that is not ASCII is not UTF-8 either."""
    while (chunk := next(chunks, b"")) and chunk.isascii():
        yield chunk.decode()
    following, encoding = next(chunks, b""), "utf-8"
    try:
        codecs.utf_8_decode(chunk + following, "strict", not following)
    except UnicodeDecodeError:
        encoding = "cp1252"
        if not quiet:
            warn(f"{file} is not UTF-8, and is read as Windows-1252. If wrong, set data.encoding.")
    yield from codecs.iterdecode(itertools.chain([chunk, following], chunks), encoding, _MARK_ERRORS)


def _with_line_feeds(pieces: Iterator[str]) -> Iterator[str]:
    """Yields the pieces with LF in place of CR and CRLF."""
    held = ""
    for piece in itertools.chain(pieces, [""]):
        text, held = held + piece, ""
        if "\r" in text:
            if piece and text.endswith("\r"):  # its LF may start the next piece
                cut = -2 if text.endswith("\r\r") else -1
                text, held = text[:cut], text[cut:]
            if "\r\r\n" in text:  # CRLF that was written through a text-mode file on Windows
                text = re.sub(r"\r{2,8}\n", "\n", text)
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        yield text


def _check_is_text(file: Location, first_line: int, text: str, encoding: str) -> None:
    problems = {_UNDECODABLE: f"this is not {encoding} text", "\0": "a NUL byte; this is not text, or is damaged"}
    for mark, problem in problems.items():
        if mark in text:
            line = first_line + text.count("\n", 0, text.index(mark))
            raise InputError(f"{file}:{line}: {problem}. {_NAME_THE_ENCODING}")


def _warn_if_utf8(file: Location, text: str, encoding: str) -> None:
    """Warns of a UTF-8 file that is read in another encoding, since `data.encoding` holds for all of a run's files."""
    with contextlib.suppress(UnicodeError):
        if not codecs.utf_8_decode(text.encode(encoding))[0].isascii():
            warn(
                f"{file} looks like UTF-8, and is read as {encoding} (data.encoding), which garbles it. "
                "Save it as UTF-8 with a byte order mark, or save all files as UTF-8 and remove the key."
            )
