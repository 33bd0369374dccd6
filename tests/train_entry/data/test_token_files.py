import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.shared import shared_path
from train_entry import InputError
from train_entry.data.token_files.pairs import Corpus, TokenFile, token_prefixes
from train_entry.storage import Location

SEQUENCES = [[2, 9, 3], [2, 100, 17, 3], [7]]
MAGICS = [b"ID\0\0", b"ICD\0\0", b"MMID\0\0", "fairseq", "megatron", "torchnet"]
DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
FAIRSEQ_DTYPES = DTYPES | {9: "<u4", 10: "<u8"}


def write_pair(prefix, magic=MAGICS[2], code=4, sequences=SEQUENCES):
    """Straight from the format's description, without the project's writer."""
    dtype, first_id = np.dtype(FAIRSEQ_DTYPES.get(code, "<f8")), int(magic == "torchnet")
    count, sizes, width = len(sequences), [len(each) for each in sequences], dtype.itemsize
    offsets = [sum(sizes[:n]) for n in range(count + 1)]
    if magic in ("fairseq", "megatron"):
        arrays = struct.pack(f"<{count}i{count}q", *sizes, *(n * width for n in offsets[:-1]))
        if magic == "megatron":
            arrays = struct.pack("<Q", 2) + arrays + struct.pack("<2q", 0, count)
        magic, index = b"MMIDIDX\0\0", struct.pack("<QBQ", 1, code, count) + arrays
    elif magic == "torchnet":
        numbers = [1, code, width, count, count, *range(count + 1), *offsets, *sizes]
        magic, index = b"TNTIDX\0\0", struct.pack(f"<{len(numbers)}q", *numbers)
    elif magic == b"MMID\0\0":
        layout = f"<BQQ{2 * count + 1}i{count}q"
        index = struct.pack(
            layout, code, count + 1, count, *range(count + 1), *sizes, *(n * width for n in offsets[:-1])
        )
    else:
        index = struct.pack(f"<BQQ{3 * count + 2}q", code, count, count, *range(count + 1), *offsets, *sizes)
    Location(f"{prefix}.idx").write(magic + index)
    Location(f"{prefix}.bin").write(np.array([n + first_id for each in sequences for n in each], dtype).tobytes())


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


@given(st.lists(st.lists(st.integers(0, 126), max_size=5), max_size=5), st.sampled_from(MAGICS), st.data())
def test_any_sequences_are_read_back(tmp_path_factory, sequences, magic, data):
    code = data.draw(st.sampled_from(list(FAIRSEQ_DTYPES if magic in ("fairseq", "torchnet") else DTYPES)))
    prefix = tmp_path_factory.mktemp("tokens") / "t"
    write_pair(prefix, magic, code, sequences)
    corpus = read(prefix)
    assert [ids.tolist() for ids in corpus] == sequences
    assert corpus.files[0].id_range() == (0, max((n for each in sequences for n in each), default=0))


@given(st.sampled_from(MAGICS), st.data())
def test_a_damaged_index_gives_a_message_or_stays_within_the_data(tmp_path_factory, magic, data):
    prefix = tmp_path_factory.mktemp("tokens") / "t"
    write_pair(prefix, magic)
    index = bytearray(prefix.with_suffix(".idx").read_bytes())
    index[data.draw(st.integers(0, len(index) - 1))] = data.draw(st.integers(0, 255))
    prefix.with_suffix(".idx").write_bytes(index)
    try:
        corpus = read(prefix)
    except InputError as error:
        assert str(prefix) in str(error)
    else:
        assert list(map(len, corpus)) == corpus.lengths.tolist()


@pytest.mark.parametrize(("magic", "code"), [("fairseq", 6), ("megatron", 7), ("megatron", 9), ("torchnet", 7)])
def test_a_type_that_the_format_lacks_for_ids_is_refused(tmp_path, magic, code):
    write_pair(tmp_path / "t", magic, code)
    with pytest.raises(InputError, match=f"the type code {code} is not"):
        read(tmp_path / "t")


@pytest.mark.parametrize("name", ["fairseq", "megatron"])
def test_files_in_the_shape_of_fairseqs_and_megatrons(name):
    corpus = read(shared_path(f"inputs/{name}-index/train.idx"))
    assert (len(corpus), sum(map(len, corpus)), max(map(len, corpus))) == (3, 15, 6)
