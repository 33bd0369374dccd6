"""The base of every typed section, and the types of keys that name files."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import core_schema

from train_entry.config.document import Key
from train_entry.storage import Location
from train_entry.storage.data_sets.address import DataLocation

S = TypeVar("S", bound=BaseModel)

IMPORT_PATH = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
ImportPath = Annotated[str, Field(pattern=f"^{IMPORT_PATH.pattern}$")]


class Section(BaseModel):
    """A part of the experiment file. Unknown keys and wrong types are errors."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        serialize_by_alias=True,
        protected_namespaces=(),
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Has the default of a path key read as a path. Pydantic would leave it a plain text."""
        for field in cls.model_fields.values():
            kinds = [kind for kind in (field.annotation, *get_args(field.annotation)) if isinstance(kind, type)]
            if isinstance(field.default, str) and any(issubclass(kind, PathKey) for kind in kinds):
                field.validate_default = True

    def at_most_one(self, *keys: str) -> None:
        """Raises `KeyProblem` if more than one of `keys` is set."""
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) > 1:
            raise KeyProblem(given[1], f"cannot be used with {given[0]}. Keep one of them.")


class KeyProblem(ValueError):
    """The error that a section's validator or a task's `check` raises to blame a key."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


class PathKey(Location):
    """A key that holds a path or URL. Loading makes it absolute."""

    @classmethod
    def _checked(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        if not isinstance(value, str) or not value.strip() or "\0" in value:
            raise ValueError("expected a path or URL.")
        check_no_credentials(value)
        return cls(value)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(
            cls._checked,
            json_schema_input_schema=core_schema.str_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(serialized),
        )

    def resolved(self, base: Location | None, endpoint: str | None) -> Self:
        """Returns this path made absolute. A relative one lies in `base`, or else in the working directory."""
        return type(self)(Location.parse(self.url, base=base).url, endpoint)


def serialized(value: Any) -> Any:
    """Returns a key's value as plain values. In a union with a path, pydantic offers every member's to this."""
    if isinstance(value, Location):
        return value.escaped() if isinstance(value, DataPath) else value.url
    if isinstance(value, list):
        return list(map(serialized, value))
    if isinstance(value, dict):
        return {key: serialized(item) for key, item in value.items()}
    return value.model_dump(mode="json", exclude_none=True) if isinstance(value, BaseModel) else value


class CodePath(PathKey):
    """A folder of Python modules, or the archive that `submit` made of one."""


class InputPath(PathKey):
    """A path that training reads. Its content is part of the run's identity, and `submit` uploads it."""


class DataPath(InputPath, DataLocation):
    """A data file, a glob of them, the prefix of a pair of token files, or a Hugging Face data set.

    The folder that it is relative to is never a pattern, so an experiment that is written out has it escaped.
    """

    def resolved(self, base: Location | None, endpoint: str | None) -> Self:
        found = Location.parse(self.escaped(), base=base).unescaped()
        return type(self)(found.url, endpoint, found.literal_parts, self.split, self.commit)


class ModelPath(InputPath):
    """A folder with a model or tokenizer, an earlier run, or a name on the Hugging Face hub."""

    @property
    def on_hub(self) -> bool:
        """Whether this is a model's name on the hub. Once resolved, only such a name is still relative."""
        return self.is_local and not self.url.startswith("/")

    def resolved(self, base: Location | None, endpoint: str | None) -> Self:
        folder = super().resolved(base, endpoint)
        could_be_on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.url)
        exists = folder.path.exists if folder.is_local else folder.exists  # `render` must not import fsspec
        return type(self)(self.url, endpoint) if could_be_on_hub and not exists() else folder


def is_on_hub(path: Location) -> bool:
    """Returns whether a path is the name of a model on the Hugging Face hub."""
    return isinstance(path, ModelPath) and path.on_hub


def check_regex(key: str, pattern: str) -> None:
    """Raises `KeyProblem` for `key` if `pattern` is not a regular expression."""
    try:
        re.compile(pattern)
    except re.error as error:
        raise KeyProblem(key, f"{pattern!r} is not a regular expression: {error}.") from None


def check_no_credentials(url: str) -> None:
    """Raises `ValueError` if the URL holds credentials, since URLs go into manifests and run folders."""
    signed = re.search(r"://.*[?&](x-amz-[\w-]+|x-goog-[\w-]+|sig|signature|\w*token|\w*key)=", url, re.IGNORECASE)
    if signed or re.search(r"://[^/]*:[^/]*@", url):
        raise ValueError("the URL holds credentials. Remove them, and give them through the environment.")


@dataclass(frozen=True)
class NamedPath:
    """A path, with the key that holds it."""

    key: Key
    path: PathKey


def paths_in(value: Any, key: Key = ()) -> Iterator[NamedPath]:
    """Yields every path in a section, with its key."""
    if isinstance(value, PathKey):
        yield NamedPath(key, value)
    elif isinstance(value, BaseModel | dict | list):
        for name, item in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from paths_in(item, (*key, name))


def with_paths(section: S, change: Callable[[Key, PathKey], PathKey]) -> S:
    """Returns a copy of a section with `change` applied to every path in it."""

    def visit(value: Any, key: Key) -> Any:
        if isinstance(value, PathKey):
            return change(key, value)
        if isinstance(value, BaseModel):
            with_a_path = {name: item for name, item in value if any(paths_in(item))}
            return value.model_copy(update=visit(with_a_path, key))
        if isinstance(value, dict):
            return {name: visit(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [visit(item, (*key, index)) for index, item in enumerate(value)]
        return value

    result: S = visit(section, ())
    return result
