"""Bytes become lines, whatever the compression, the encoding and the line ends."""

import bz2
import codecs
import gzip
import lzma

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from train_entry import InputError
from train_entry.data.compression import CHUNK
from train_entry.data.reading import Reading
from train_entry.data.text import read_lines
from train_entry.storage import Location

LINES = ["text,label", "the café is shut,0", "", "it costs £5,1"]
TEXT = "\n".join(LINES) + "\n"
PACKERS = {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress, "zstd": zstandard.compress}


def read(content, encoding=None):
    (file := Location("memory://text/f.txt")).write(content)
    return list(read_lines(file, encoding))


def read_leniently(content):
    (file := Location("memory://text/f.txt")).write(content)
    reading = Reading(is_lenient=True)
    return list(reading.run(read_lines(file))), [note for _, note in reading.notes]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_encodings_and_line_ends_are_detected(encoding, end):
    assert read(TEXT.replace("\n", end).encode(encoding)) == LINES


def test_a_bom_wins_over_the_key_and_may_start_later_lines():
    assert read(2 * (codecs.BOM_UTF8 + TEXT.encode()), "cp1251") == 2 * LINES
    assert read(f"\ufeff{TEXT}".encode("utf-16-be"), "cp1251") == LINES


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before_border", [-70_000, 0, 1, 2, 3])
def test_the_first_accent_and_a_line_end_may_lie_anywhere(encoding, before_border):
    filler = ("some plain words " * 20_000)[: CHUNK - before_border]
    assert read(f"{filler}é\r\nvoilà\r\n".encode(encoding), encoding) == [f"{filler}é", "voilà"]
    assert read_leniently(f"{filler}é\r\nb".encode(encoding))[0] == [f"{filler}é", "b"]
    assert read(f"{filler}\r\r\nb".encode()) == [filler, "b"]


def test_utf_16_may_be_cut_inside_a_surrogate_pair():
    text = ("some plain words " * 10_000)[: CHUNK // 2 - 2] + "😊"
    assert read(text.encode("utf-16")) == [text]


@given(st.lists(st.text("a1 ,£Ã©â€™¿😊木я\x1b\u200b", max_size=6), max_size=4))
def test_utf_8_is_never_taken_for_another_encoding(lines):
    lines = ["£5,1", *lines]
    assert read("".join(f"{line}\n" for line in lines)) == lines
    assert read("£5,1\n") == ["£5,1"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("CAFÉ’S MENU, não há ações", "cp1252"),
        ("zażółć gęślą jaźń\nbyło miło", "cp1250"),
        ("это очень хороший фильм", "cp1251"),
        ("とても良い映画です", "shift_jis"),
        ("这部电影很好看", "gbk"),
    ],
)
def test_other_encodings_must_be_named(text, encoding, messages):
    with pytest.raises(InputError, match=r"f.txt:2: this is not utf-8 text.*data.encoding"):
        read(f"text\n{text}".encode(encoding))
    assert read(text.encode(encoding), encoding) == text.split("\n")
    assert not messages.text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_bom_must_be_named_with_its_byte_order(encoding):
    for named in (None, "utf-16"):
        with pytest.raises(InputError, match=r"f.txt:\d: .*data.encoding .*utf-16-le"):
            read(TEXT.encode(encoding), named)
    assert read(TEXT.encode(encoding), encoding) == LINES


@pytest.mark.parametrize("text", ["CAFÉ’S MENU\nnão há ações", "£5,1", "café"])
def test_a_lenient_run_reads_windows_text_with_a_warning_and_utf_8_without(text):
    warning = "memory://text/f.txt is not UTF-8, and is read as Windows-1252. If wrong, set data.encoding."
    assert read_leniently(text.encode("cp1252")) == (text.split("\n"), [warning])
    assert read_leniently(text.encode()) == (text.split("\n"), [])


def test_utf_8_that_the_key_garbles_gets_one_warning(messages):
    assert read("café\n".encode() * 100_000, "cp1252")[-1] == "cafÃ©"
    assert messages.text.count("f.txt looks like UTF-8, and is read as cp1252 (data.encoding)") == 1


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(InputError, match=f"There is no encoding '{name}'"):
        read(TEXT, name)


@pytest.mark.parametrize(("damage", "problem"), [(b"\xff", "this is not utf-8 text"), (b"\0", "a NUL byte")])
def test_late_damage_has_its_line(damage, problem):
    with pytest.raises(InputError, match=f"f.txt:80001: {problem}"):
        read(TEXT.encode() * 20_000 + damage)


@pytest.mark.parametrize("kind", PACKERS)
def test_compression_is_told_by_content_and_may_have_several_frames(kind):
    assert read(2 * PACKERS[kind](TEXT.encode())) == 2 * LINES


@pytest.mark.parametrize("kind", PACKERS)
def test_a_cut_or_damaged_last_frame_is_refused(kind):
    frame = PACKERS[kind](TEXT.encode())
    for last in (frame[:-5], frame[:11], b"?" + frame[1:]):
        with pytest.raises(InputError, match=f"the {kind} file is cut short or damaged"):
            read(frame + last)


def test_a_large_window_is_refused():
    parameters = zstandard.ZstdCompressionParameters(window_log=20)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    frame = bytearray(packer.compress(TEXT.encode()) + packer.flush())
    frame[5] = (31 - 10) << 3  # the window descriptor of RFC 8878, for 2 GiB
    with pytest.raises(InputError, match="zstd window is over the limit of 128 MiB"):
        read(bytes(frame))
