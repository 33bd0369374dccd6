"""Small files that unpack to gigabytes are refused by a process that has little memory."""

import bz2
import gzip
import lzma
import struct
import subprocess
import sys
import zipfile

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
import zstandard

READ_EACH = """
import resource, sys
import openpyxl, psutil, pyarrow.compute, pyarrow.parquet
from train_entry.data.tables.rows import TableData
from train_entry.data.tables.reader import read_table
from train_entry.errors import InputError
from train_entry.storage import Location

cap = psutil.Process().memory_info().data + 400_000_000
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for path in sys.argv[1:]:
    try:
        print(sum(1 for _ in read_table(Location(path), TableData(train=path), ["text"], [], True)), "rows")
    except InputError as error:
        print(error)
"""


def write_bombs(folder):
    rows = b"text\n" * 400_000
    for name, pack in {"gz": gzip, "xz": lzma, "zst": zstandard}.items():
        (folder / f"rows.csv.{name}").write_bytes(pack.compress(rows) * 1000)
    (folder / "rows.csv.bz2").write_bytes(bz2.compress(b"\n" * 2_000_000) * 1000)

    with zipfile.ZipFile(folder / "strings.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/workbook.xml", "<workbook/>")
        book.writestr("xl/sharedStrings.xml", b" " * 45_000_000)

    repeated = pyarrow.table({"text": pyarrow.DictionaryArray.from_arrays([0] * 2000, ["a" * 2_000_000])})
    pyarrow.parquet.write_table(
        repeated, folder / "repeated.parquet", compression="zstd", store_schema=False, dictionary_pagesize_limit=1 << 22
    )
    with pyarrow.ipc.new_file(folder / "repeated.arrow", repeated.schema, options=packed()) as writer:
        writer.write(repeated)

    table, sink = pyarrow.table({"text": ["a" * 1_000_000]}), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema, options=packed()) as writer:
        writer.write(table)
    stream = sink.getvalue().to_pybytes()
    (folder / "declared.arrow").write_bytes(stream.replace(struct.pack("<q", 10**6), struct.pack("<q", 10**10)))


def packed():
    return pyarrow.ipc.IpcWriteOptions(compression="zstd")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_every_kind_of_bomb_is_refused_under_a_cap_on_memory(tmp_path):
    write_bombs(tmp_path)
    files = sorted(map(str, tmp_path.iterdir()))
    done = subprocess.run([sys.executable, "-c", READ_EACH, *files], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert [line.partition(" plus")[0] for line in done.stdout.splitlines()] == [
        f"{file} unpacks to over the limit of 32 MB" for file in files
    ]
