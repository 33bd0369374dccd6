"""Turns pydantic's validation errors into one message with a place and a fix."""

import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from train_entry.config.document import Document, Key
from train_entry.config.other_tools.advice import advice_for
from train_entry.config.section import KeyProblem
from train_entry.errors import quoted, suggestion

S = TypeVar("S", bound=BaseModel)

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list, as [a, b]",
    "dict_type": "a map of `key: value`",
    "model_type": "a map of `key: value`",
}


def checked(section: type[S], values: Any, document: Document, key: Key = ()) -> S:
    """Validates `values`, which lie at `key` of the document, as a `section`. Any mistake raises `InputError`."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        detail = _most_helpful(error.errors(), values)
        place = _key_of(detail, values)
        cause = detail.get("ctx", {}).get("error")
        blamed = tuple(cause.key.split(".")) if isinstance(cause, KeyProblem) else ()
        raise document.error((*key, *place, *blamed), _message(detail, section, key, place)) from None


def _most_helpful(details: list[ErrorDetails], values: Any) -> ErrorDetails:
    """Returns the one error to report, of all that pydantic found."""
    # A misspelt key also leaves the right one missing, so it explains more.
    for detail in details:
        if detail["type"] == "extra_forbidden":
            return detail
    # A union gives an error for each of its members. The deepest comes from the member that the user meant.
    of_first_key = [detail for detail in details if detail["loc"][:1] == details[0]["loc"][:1]]
    return max(of_first_key, key=lambda detail: (len(_key_of(detail, values)), detail["type"] not in _EXPECTED))


def _key_of(detail: ErrorDetails, values: Any) -> Key:
    """Returns the key of an error as the user wrote it, without the names of union members that pydantic adds."""
    place: Key = ()
    for part in detail["loc"]:
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and isinstance(part, int)):
            place, values = (*place, part), typing.cast(Any, values)[part]
    return (*place, detail["loc"][-1]) if detail["type"] == "missing" else place


def _message(detail: ErrorDetails, section: type[BaseModel], key: Key, place: Key) -> str:
    kind, value = detail["type"], detail["input"]
    if kind == "extra_forbidden":
        advice = advice_for((*key, *place), value, lambda ours: _can_take(section, key, tuple(ours.split("."))))
        return f"unknown key. {advice or suggestion(str(place[-1]), _keys_at(section, place[:-1]))}"
    if kind == "missing":
        return "this key is required. Add it."
    if kind == "value_error":
        return str(detail["ctx"]["error"])
    found = "nothing" if value is None else quoted(value)
    if kind in _EXPECTED:
        hint = " Put it in quotes." if kind == "string_type" and isinstance(value, int | float) else ""
        return f"expected {_EXPECTED[kind]}, found {found}.{hint}"
    return f"{detail['msg'].removeprefix('Input ')}, found {found}."


def _can_take(section: type[BaseModel], key: Key, other: Key) -> bool:
    """Tells whether the key `other` is in the section at `key`, or else lies outside it."""
    is_inside = 0 < len(key) < len(other) and other[: len(key)] == key
    return not is_inside or other[-1] in _keys_at(section, other[len(key) : -1])


def _keys_at(section: type[BaseModel], place: Key) -> list[str]:
    """Returns the keys that are allowed in the section at `place`."""
    fields = {field.alias or name: field for name, field in section.model_fields.items()}
    if not place:
        return list(fields)
    field = fields.get(str(place[0]))
    return [key for inner in _sections_in(field and field.annotation) for key in _keys_at(inner, place[1:])]


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections_in(argument)
