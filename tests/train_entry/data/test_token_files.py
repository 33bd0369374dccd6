import struct

import numpy as np
import pytest

from tests.support.shared import shared_path
from train_entry import InputError
from train_entry.data.token_files import DTYPES, Corpus, TokenFile, token_prefixes
from train_entry.storage import Location

SEQUENCES = [[2, 9, 3], [2, 100, 17, 3], [7]]
MAGICS = [b"ID\0\0", b"ICD\0\0", b"MMID\0\0"]


def write_pair(prefix, magic=MAGICS[2], code=4, sequences=SEQUENCES):
    """Straight from the format's description, without the project's writer."""
    count, sizes, width = len(sequences), [len(each) for each in sequences], np.dtype(DTYPES[code]).itemsize
    offsets = [sum(sizes[:n]) for n in range(count + 1)]
    if magic == b"MMID\0\0":
        layout = f"<BQQ{2 * count + 1}i{count}q"
        index = struct.pack(
            layout, code, count + 1, count, *range(count + 1), *sizes, *(n * width for n in offsets[:-1])
        )
    else:
        index = struct.pack(f"<BQQ{3 * count + 2}q", code, count, count, *range(count + 1), *offsets, *sizes)
    Location(f"{prefix}.idx").write(magic + index)
    Location(f"{prefix}.bin").write(np.array([n for each in sequences for n in each], DTYPES[code]).tobytes())


def read(path):
    return Corpus([TokenFile(prefix) for prefix in token_prefixes(Location(str(path)))])


@pytest.mark.parametrize("code", DTYPES)
@pytest.mark.parametrize("magic", MAGICS)
def test_every_kind_and_type(tmp_path, magic, code):
    write_pair(tmp_path / "t", magic, code)
    assert [ids.tolist() for ids in read(tmp_path / "t")] == SEQUENCES


def test_either_file_or_a_glob_names_a_pair_and_a_remote_one_is_fetched_once(monkeypatch):
    for name in "ab":
        write_pair(f"memory://shards/{name}")
    assert [ids.tolist() for ids in read("memory://shards/*.idx")] == 2 * SEQUENCES
    Location("memory://shards/c.txt").write("text")
    with pytest.raises(InputError, match="matches token files and also"):
        read("memory://shards/*")
    monkeypatch.delattr(Location, "copy_from")
    assert len(read("memory://shards/a.bin")) == 3


@pytest.mark.parametrize("magic", MAGICS)
@pytest.mark.parametrize("suffix", ["idx", "bin"])
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, magic, suffix):
    write_pair(tmp_path / "t", magic)
    file = tmp_path / f"t.{suffix}"
    content = file.read_bytes()
    for size in range(len(content)):
        file.write_bytes(content[:size])
        with pytest.raises(InputError, match=rf"t\.{suffix} is (truncated|not a token index)"):
            read(tmp_path / "t")


@pytest.mark.parametrize(("name", "items", "tokens"), [("valid", 170, 67_690), ("test", 57, 23_997)])
def test_public_files_have_their_published_sizes(name, items, tokens):
    corpus = read(shared_path(f"data/indexed/tiny_dataset.{name}.src.idx"))
    assert (len(corpus), sum(map(len, corpus))) == (items, tokens)
