"""Calls a user's function with the keyword arguments that TRL gives a reward function, and checks what it returns."""

import asyncio
import copy
import functools
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

from train_entry.data.tables.rows import Row
from train_entry.errors import InputError, first_line, listed, quoted
from train_entry.importing import import_object

_LARGEST = sys.float_info.max
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class ScorerRow:
    """A row of data as a function gets it. For a chat, `prompt` and `reference` are lists of messages."""

    row: Row
    prompt: Any
    reference: Any
    is_chat: bool = False


@dataclass(frozen=True)
class Completion:
    """A model's answer to a row: a text or a prediction, and the same as a chat's message if it was generated."""

    value: Any
    message: dict[str, Any] | None = None
    ids: Sequence[int] = ()

    def shaped_for(self, row: ScorerRow) -> Any:
        return [self.message] if row.is_chat else self.value


class RewardFunction:
    """The function at `path`, which the experiment's `key` names. Any fault of its own raises an `InputError`."""

    def __init__(self, path: str, key: str) -> None:
        self.path = path
        self._key = key
        try:
            self.function: Callable[..., Any] = import_object(path)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
        if inspect.isclass(self.function) or not callable(self.function):
            raise self._error("is not a function. Name a function, or an object that can be called.")
        try:
            parameters = inspect.signature(self.function).parameters.values()
        except ValueError:  # written in C
            raise self._error("does not take keyword arguments, such as `completions`.") from None
        if any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
            raise self._error("must take its arguments by keyword, such as `completions`.")
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._named = [each for each in parameters if each.kind in _NAMED]

    def __call__(
        self, rows: Sequence[ScorerRow], completions: Sequence[Completion], columns: Iterable[str]
    ) -> list[float | None]:
        """Returns a finite number or None for each completion. A row that lacks one of `columns` has None there."""
        arguments = self._chosen(_arguments(rows, completions, columns))
        try:
            # A function may change what it gets, and the rows are used again.
            result = self.function(**copy.deepcopy(arguments))
            if inspect.isawaitable(result):
                result = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop(os.getpid())).result()
            result = _plain(result)
            if isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | set):
                result = list(map(_plain, result))
        except (Exception, SystemExit) as error:
            raise self._error(f"raised {_described(error)}.") from error
        if not isinstance(result, list):
            raise self._error(f"returned {quoted(result)}, and must return a list with an item for each completion.")
        if len(result) != len(rows):
            raise self._error(f"returned {len(result):,} values for {len(rows):,} completions.")
        return list(map(self._number, result, rows))

    def _chosen(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments that the function takes."""
        for parameter in self._named:
            if parameter.default is parameter.empty and parameter.name not in arguments:
                raise self._error(
                    f"takes {quoted(parameter.name)}, and the data has no such column. "
                    f"It can take {listed(arguments, 30)}."
                )
        if self._takes_all:
            return arguments
        return {each.name: arguments[each.name] for each in self._named if each.name in arguments}

    def _number(self, value: Any, row: ScorerRow) -> float | None:
        if value is None:
            return None
        if not (isinstance(value, int | float | Fraction) and -_LARGEST <= value <= _LARGEST):  # which NaN is not
            raise self._error(
                f"returned {quoted(value)} for {row.row.file}:{row.row.line}. "
                "Return a finite number, or None to leave a row out."
            )
        return float(value)

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._key}: {self.path} {problem}")


def _arguments(rows: Sequence[ScorerRow], completions: Sequence[Completion], columns: Iterable[str]) -> dict[str, Any]:
    return {
        "references": [row.reference for row in rows],  # a column of this name wins, as it would in TRL
        **{column: [row.row.cells.get(column) for row in rows] for column in columns},
        "prompts": [row.prompt for row in rows],
        "completions": [completion.shaped_for(row) for row, completion in zip(rows, completions, strict=True)],
        "completion_ids": [list(completion.ids) for completion in completions],
        # Always the end of training, so that the scores of different steps compare.
        "trainer_state": SimpleNamespace(global_step=1, max_steps=1, epoch=1.0, num_train_epochs=1),
        "log_extra": _log_nothing,
        "log_metric": _log_nothing,
    }


def _log_nothing(*values: Any, **named: Any) -> None:
    """Stands in for TRL's `log_extra` and `log_metric`."""


def _plain(value: Any) -> Any:
    """Returns an array, a tensor or one of their scalars as Python's own values, and a Decimal as a float."""
    if isinstance(value, Decimal):
        return float(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _described(error: BaseException) -> str:
    """Returns an error's type and text, and the last line that it passed in the file of the function."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    frames = [frame for frame in frames if f"{os.sep}concurrent{os.sep}" not in frame.filename]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    kind, text = type(error).__name__, first_line(error).rstrip(".")
    return f"{kind}{'' if text == kind else f': {text}'}{place}"


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as error:  # which would end the loop, and leave the caller waiting
        raise RuntimeError("it called sys.exit") from error


@functools.cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Returns the process's loop for async functions. It lasts, since their clients are bound to one loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="podtrain scorers", daemon=True).start()
    return loop
