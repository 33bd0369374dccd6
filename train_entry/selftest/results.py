"""The checks of a self-test in their order, and the result of one. This module imports no torch."""

from typing import Literal

from train_entry.storage.records import Message, Value

COLLECTIVES = ("all-reduce", "all-gather", "all-to-all")
TRAININGS = (
    *(f"{model}, {mode}" for model in ("encoder", "decoder") for mode in ("plain", "exact", "sharded")),
    "decoder, exact sharded",  # only a decoder is promised the bits of an unsharded run
)
GROUP_CHECKS = ("start", *COLLECTIVES, "one process", *TRAININGS, "fast path", "speed")
"""The checks that the processes make together, both here and in pods."""


class Result(Value):
    """What a check found."""

    result: Literal["passed", "failed", "not run"] = "passed"
    detail: Message = ""
    figures: dict[str, int | float | str] = {}
    ends_test: bool = False
    """Whether no later check can run, as after an error that may have left the process group broken."""

    @classmethod
    def of_error(cls, cause: str) -> "Result":
        return cls(result="failed", detail=cause, ends_test=True)
