"""Our own writer and reader of safetensors files, against the library's."""

import hashlib

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from train_entry.checkpointing.tensor_file import DamagedFile, Snapshot, TensorReader
from train_entry.storage import Location

TENSORS = {
    "matrix": torch.arange(12.0).view(3, 4),
    "narrow": torch.arange(3, dtype=torch.bfloat16),
    "flags": torch.tensor([True, False, True]),
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 2),
}


def reader_of(content, piece=7):
    """Returns a reader whose file comes in pieces that end in the middle of values."""

    class InPieces(Location):
        def chunks(self):
            return (content[start : start + piece] for start in range(0, len(content), piece))

    return TensorReader(InPieces("/file"), len(content))


def test_the_library_reads_a_snapshot():
    tensors = TENSORS | {"transposed": TENSORS["matrix"].T}
    torch.testing.assert_close(safetensors.torch.load(bytes(Snapshot().take(tensors))), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_librarys_file_is_read_into_tensors_of_any_layout(device):
    content = safetensors.torch.save(TENSORS)
    reader = reader_of(content)
    targets = {name: spec.empty(device) for name, spec in reader.specs.items()}
    targets |= {"matrix": torch.empty(4, 3, device=device).T, "narrow": torch.empty(3, device=device)}
    reader.read_ranges({name: (0, target) for name, target in targets.items()})
    torch.testing.assert_close(targets, TENSORS, rtol=0, atol=0, check_dtype=False, check_device=False)
    assert reader.sha256() == hashlib.sha256(content).hexdigest()


@given(st.data())
def test_any_damage_is_noticed_and_raises_nothing_else(data):
    content = bytearray(whole := bytes(Snapshot().take(TENSORS)))
    place = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[place:]
    else:
        content[place] ^= data.draw(st.integers(1, 255))
    try:
        reader = reader_of(bytes(content))
        reader.read_ranges({name: (0, spec.empty("cpu")) for name, spec in reader.specs.items()})
    except DamagedFile:
        return
    assert reader.sha256() == hashlib.sha256(content).hexdigest() != hashlib.sha256(whole).hexdigest()
