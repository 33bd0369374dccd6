import hypothesis.strategies as st
import pytest
from hypothesis import given

from train_entry.storage.stores import multipart


def test_the_parts_stay_within_the_limits_of_s3_for_a_file_of_5_tib():
    sizes = [multipart.part_size(index) for index in range(10_000)]
    assert min(sizes) >= 5 << 20 and max(sizes) <= 5 << 30 and sum(sizes) >= 5 << 40


@given(st.lists(st.binary(max_size=9)))
def test_the_parts_hold_the_pieces_and_only_the_last_is_short(pieces):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multipart, "part_size", lambda index: 3 + index)
        *full, last = multipart.parts_of(pieces)
    assert b"".join([*full, last]) == b"".join(pieces)
    assert [len(part) for part in full] == list(range(3, 3 + len(full)))
    assert len(last) <= 3 + len(full) and (last or not full)
