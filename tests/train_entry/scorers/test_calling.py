"""A function is called as TRL calls a reward function, and each of its faults gets one message."""

import asyncio
import functools
import math
import sys

import numpy as np
import pytest
import torch

from train_entry import InputError
from train_entry.data.tables.rows import Row
from train_entry.scorers.calling import Completion, RewardFunction, ScorerRow

ROWS = [
    ScorerRow(Row("val.jsonl", 1, {"solution": [4], "level": 1}, {}), "2+2=", "4"),
    ScorerRow(Row("val.jsonl", 2, {"solution": [6]}, {}), "3+3=", "6"),
]
COMPLETIONS = [Completion("4", ids=[7, 0]), Completion("5", ids=[8, 8, 8, 8, 8, 0])]


@pytest.fixture
def call(monkeypatch):
    def result_of(function):
        monkeypatch.setattr(sys.modules[__name__], "scorer", function, raising=False)
        return RewardFunction(f"{__name__}:scorer", "the.key")(ROWS, COMPLETIONS, ["solution", "level"])

    return result_of


async def later(completions):
    await asyncio.sleep(0)
    return list(map(int, completions))


async def leaves(completions):
    sys.exit(0)


class Scaled:
    def __call__(self, completions, scale=2, **others):
        return [scale * int(each) for each in completions]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda completions, references: map(str.__eq__, completions, references), [1, 0]),
        (lambda *, level: level, [1, None]),
        (lambda completions: np.array(completions) == "4", [1, 0]),
        (lambda completion_ids: [torch.tensor(len(ids)) for ids in completion_ids], [2, 6]),
        (lambda trainer_state: [trainer_state.global_step / trainer_state.max_steps] * 2, [1, 1]),
        (lambda log_metric, log_extra: [log_metric("a", 1), log_extra("b", [])], [None, None]),
        (later, [4, 5]),
        (Scaled(), [8, 10]),
        (functools.partial(Scaled(), scale=3), [12, 15]),
    ],
)
def test_a_function_gets_what_it_names(call, function, expected):
    assert call(function) == expected


def test_a_function_cannot_change_the_rows(call):
    for _ in range(2):
        assert call(lambda solution: [each.pop() for each in solution]) == [4, 6]


def test_an_async_function_keeps_its_loop_even_where_another_runs(call):
    async def loop_id(completions):
        return [id(asyncio.get_running_loop()) % 2**40] * 2

    async def as_in_a_notebook():
        return call(loop_id)

    assert asyncio.run(as_in_a_notebook()) == call(loop_id)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1], "returned 1 values for 2 completions"),
        (lambda completions: 0.5, "returned 0.5, and must return a list"),
        (lambda completions: "10", "must return a list"),
        (lambda completions: [1, math.nan], r"returned nan for val.jsonl:2\. Return a finite number, or None"),
        (lambda completions: completions, "returned .4. for val.jsonl:1"),
        (lambda completions: [10**400, 1], "Return a finite number"),
        (lambda completions: (1 / 0 for _ in completions), r"raised ZeroDivisionError: .*test_calling.py:\d+\)"),
        (lambda completions: sys.exit(0), "raised SystemExit"),
        (leaves, "it called sys.exit"),
        (lambda answer: answer, "takes .answer., and the data has no such column. It can take references, solution"),
        (Scaled, "is not a function"),
        (len, "by keyword"),
    ],
)
def test_a_fault_names_the_key_and_its_cause(call, function, message):
    with pytest.raises(InputError, match=rf"^the\.key: \S+:scorer .*{message}"):
        call(function)
