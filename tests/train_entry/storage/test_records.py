"""Each kind of stored record has a format version of its own."""

import contextlib
import dataclasses
import importlib
import inspect
import json
import pkgutil
from typing import Literal, get_args, get_origin

import pytest
from pydantic import BaseModel

import launcher
import train_entry
from train_entry.storage import Location
from train_entry.storage.records import NewerFormat, Record


@pytest.fixture(scope="module")
def kinds():
    """Every subclass of `Record` in the two packages."""
    found = set()
    for package in (train_entry, launcher):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            # A `__main__` would run, and `ray_tune` needs an extra.
            if not module.name.endswith((".__main__", ".ray_tune")):
                classes = inspect.getmembers(importlib.import_module(module.name), inspect.isclass)
                found |= {kind for _, kind in classes if Record in kind.__mro__[1:]}
    assert {kind.__module__.partition(".")[0] for kind in found} == {"train_entry", "launcher"}
    return sorted(found, key=str)


def sample(annotation):
    """Returns a small value of a type. A model gets its required fields only."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)[0]
    if type(None) in get_args(annotation):
        return None
    if get_origin(annotation):
        return get_origin(annotation)()
    if dataclasses.is_dataclass(annotation):
        return annotation(**{field.name: sample(field.type) for field in dataclasses.fields(annotation)})
    if issubclass(annotation, BaseModel):
        required = {name: field for name, field in annotation.model_fields.items() if field.is_required()}
        return annotation(**{name: sample(field.annotation) for name, field in required.items()})
    return annotation(1)


def write_samples(kinds, folder):
    files = {kind: Location(str(folder / f"{kind.__module__}.{kind.__name__}.json")) for kind in kinds}
    for kind, file in files.items():
        sample(kind).write(file)
    return files


def stored_format(file):
    return json.loads(file.read())["format"]


@contextlib.contextmanager
def next_format(kind):
    """Raises the version of one kind, as a later release would."""
    field = kind.model_fields["format"]
    field.default += 1
    try:
        kind.model_rebuild(force=True)
        yield
    finally:
        field.default -= 1
        kind.model_rebuild(force=True)


def test_every_kind_declares_its_own_format(kinds):
    assert [kind for kind in kinds if "format" not in inspect.get_annotations(kind)] == []
    assert [kind for kind in kinds if kind.model_fields["format"].is_required()] == []
    assert min(kind.current_format() for kind in kinds) >= 1


def test_raising_one_kinds_version_leaves_the_others_files_as_they_were(kinds, tmp_path):
    before = write_samples(kinds, tmp_path / "before")
    for raised in kinds:
        with next_format(raised):
            after = write_samples(kinds, tmp_path / "after")
            assert [kind for kind in kinds if kind.read(before[kind]) is None] == []
        assert stored_format(after[raised]) == stored_format(before[raised]) + 1
        for other in set(kinds) - {raised}:
            assert stored_format(after[other]) == stored_format(before[other])
            holds_the_raised_kind = any(isinstance(value, raised) for _, value in sample(other))
            if not holds_the_raised_kind:
                assert after[other].read() == before[other].read()


def test_a_file_of_a_newer_format_asks_for_an_upgrade(kinds, tmp_path):
    for kind in kinds:
        with next_format(kind):
            file = write_samples([kind], tmp_path)[kind]
        with pytest.raises(NewerFormat, match=rf"has format {kind.current_format() + 1}, .* Upgrade it"):
            kind.read(file)


@pytest.mark.parametrize("content", ["", '{"format": 1', "[1]", "{}", '{"format": 0}', '{"format": "2"}'])
def test_a_damaged_file_is_not_taken_for_a_newer_one(kinds, tmp_path, content):
    file = Location(str(tmp_path / "record.json"))
    file.write(content)
    assert [kind for kind in kinds if kind.read(file) is not None] == []
