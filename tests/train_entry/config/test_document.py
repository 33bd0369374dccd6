import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from train_entry import InputError
from train_entry.config.document import dump_yaml, parse_assignment, parse_document


def test_an_assignment_reads_scientific_notation_as_a_number_and_no_as_text():
    assert parse_assignment("a.b=1.0e5") == ("a.b", 100000.0)
    assert parse_assignment("a=no") == ("a", "no")


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 5000,
        "a: &a [*a]",
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)),
    ],
    ids=["nesting", "cycle", "aliases"],
)
def test_limits(text):
    with pytest.raises(InputError, match="over the limit"):
        parse_document(text.encode(), "e.yaml")


@given(st.text() | st.sampled_from(["1e-4", "no", "010", "null", "1_0", "~", "0x1", "TRUE", "<<", "2020-01-01"]))
def test_dumped_text_stays_text_for_every_reader(text):
    dumped = dump_yaml({"key": text})
    assert parse_document(dumped.encode(), "x").values == yaml.safe_load(dumped) == {"key": text}
