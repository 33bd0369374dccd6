"""What ranks send each other arrives as it was, and is never more than data."""

import json
import math
import pickle
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.processes import on_ranks
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.values import decode, encode
from train_entry.errors import InputError


@dataclass(frozen=True, slots=True)
class Hits:
    right: int
    by_label: Counter


class Span(NamedTuple):
    start: int
    end: int


VALUES = [
    *(None, True, 2**80, 0.1 + 0.2, -0.0, math.inf, math.nan, "é\ud800", b"\0\xff", 1 - 2j),
    *(Fraction(1, 3), Decimal("0.10"), (), [(1, [2])], {3}, frozenset({(1, "a")})),
    *({"tuple": [1]}, {1: None, "1": {}}, Counter({("B", "I"): 2.5, "none": 0}), OrderedDict(b=1, a=2)),
    *(np.arange(6.0).reshape(2, 3).T, np.zeros((0, 4), np.int8), np.array(1.5), np.array(["ab", "c"])),
    *(np.float64(0.1), np.float32(0.1), np.int64(-3), np.bool_(True), np.str_("label"), np.str_("")),
    *(torch.arange(6).view(2, 3).T, torch.tensor(0.5, dtype=torch.bfloat16)),
    *(Hits(1, Counter(a=1)), [Span(1, 2)]),
]


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_a_value_arrives_as_pickle_would_bring_it(value):
    arrived, reference = decode(encode(value)), pickle.loads(pickle.dumps(value))
    assert type(arrived) is type(reference)
    assert repr(arrived) == repr(reference)


def test_what_arrives_can_be_added_to():
    array, counts = decode(encode([np.ones(2), defaultdict(int, a=1)]))
    array += 1
    assert array.tolist() == [2, 2] and counts == {"a": 1}


@pytest.mark.parametrize("value", [object(), print, np.array([None]), type("Own", (list,), {})()])
def test_anything_other_than_data_is_refused_by_its_sender(value):
    with pytest.raises(InputError, match=f"cannot send each other a value of the class {type(value).__qualname__}"):
        encode({"statistic": [value]})


@pytest.mark.parametrize(("module", "name"), [("builtins", "print"), ("pathlib", "Path"), ("absent", "Absent")])
def test_a_message_cannot_name_a_function_or_an_ordinary_class(module, name):
    with pytest.raises(ValueError, match="no plain dataclass"):
        decode(json.dumps({"record": [module, name, []]}).encode())


def gather_without_pickle():
    ranks = Ranks.from_environment(60)
    with mock.patch("torch.distributed.distributed_c10d._unpickler", side_effect=AssertionError("unpickled")):
        return [ranks.all_gather_values((ranks.rank, "x" * length * ranks.rank)) for length in range(225, 255)]


def test_ranks_gather_short_and_long_values_without_unpickling():
    expected = [[(0, ""), (1, "x" * length)] for length in range(225, 255)]
    assert on_ranks(2, gather_without_pickle) == [expected, expected]
