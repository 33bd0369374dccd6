"""The key `data.sources`: several data sets, each with keys of its own and a weight."""

from __future__ import annotations

import difflib
import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import ConfigDict, Field, model_serializer

from train_entry.config.document import Document, Key
from train_entry.config.problems import checked
from train_entry.config.section import Section, serialized
from train_entry.errors import listed, quoted

if TYPE_CHECKING:
    from train_entry.config.loop import DataSection

SPLITS = ("train", "val", "test")
VALIDATION_KEYS = ("val", "split_column", "val_fraction")
"""The keys that give validation data, of which a section has at most one."""
NO_SOURCE = ""
"""In a mixture, the name for the files of `data.val` and `data.test`, which belong to no source."""
MOST_SOURCES = 256

_RUN_KEYS = {"sources", "workers", "cache", "max_length", "max_target_length", "mask_probability", "multi_label"}
_RUN_KEYS |= {"use_chat_template", "pose_dim", "joint_dim"}
_NAME = re.compile(r"\w([\w +-]{0,62}[\w+])?")
# A task's section may require `train`, and must also be checked where it has none.
_ANY_TRAIN = {"train": "unread"}


class DataSource(Section):
    """One data set of a mixture. Its further keys are those of the task's `data` section that it sets itself."""

    model_config = ConfigDict(extra="allow")

    weight: Annotated[float, Field(ge=0, le=1e12)] | None = None
    """How many examples it gives in proportion to the others. With 0 it is only validated."""

    @property
    def own_keys(self) -> dict[str, Any]:
        return self.model_extra or {}

    @model_serializer
    def _as_values(self) -> dict[str, Any]:
        weight = {} if self.weight is None else {"weight": self.weight}
        return {key: serialized(value) for key, value in self.own_keys.items()} | weight


def keys_not_inherited(own: dict[str, Any]) -> tuple[str, ...]:
    """Returns the keys of `data` that are no defaults for a source that has these keys of its `own`."""
    has_validation = any(own.get(key) is not None for key in VALIDATION_KEYS)
    return ("sources", *SPLITS, *(VALIDATION_KEYS if has_validation else ()))


def run_keys(section: type[DataSection]) -> set[str]:
    """Returns the keys that a source cannot set, since they act on the whole run after the files are read."""
    built_in = _built_in_base(section)
    return (_RUN_KEYS | (section.model_fields.keys() - built_in.model_fields.keys())) - set(section.source_keys)


def key_within_source(key: Key) -> Key:
    """Returns a source's key as if it stood directly under `data`, and any other key as it is."""
    return ("data", *key[3:]) if key[:2] == ("data", "sources") and len(key) > 3 else key


def split_of_key(key: Key) -> str | None:
    """Returns the split whose files a key names, such as `val` for `data.sources.chats.val`, or else None."""
    section, name = (*key_within_source(key), None)[:2]
    return str(name) if section == "data" and name in SPLITS else None


def checked_data(section: type[DataSection], values: Any, document: Document) -> DataSection:
    """Validates the `data` section, and each of its sources with the keys that it inherits."""
    if not (isinstance(values, dict) and _is_mixture(section, values.get("sources"))):
        return checked(section, values, document, ("data",))
    sources = _named_maps(values["sources"], document)
    if values.get("train") is not None:
        raise document.error(("data", "train"), "cannot be used with data.sources. Make it a source of its own.")
    shared = {key: value for key, value in values.items() if key != "sources"}
    for key in section.shape_keys:
        if shared.get(key) is None and all(own.get(key) is not None for own in sources.values()):
            shared[key] = next(iter(sources.values()))[key]
    data = checked(section, shared | _ANY_TRAIN, document, ("data",))
    # In the order of their names, since a file that lists them in another order is the same run.
    found = {name: _checked_source(data, shared, name, sources[name], document) for name in sorted(sources)}
    if all(source.weight == 0 for source in found.values()):
        raise document.error(("data", "sources"), "every weight is 0, which leaves nothing to train on.")
    data = data.model_copy(update={"train": None, "sources": found})
    data.model_fields_set.discard("train")
    return data


def _built_in_base(section: type[DataSection]) -> type[DataSection]:
    return next(base for base in section.__mro__ if base.__module__.startswith("train_entry."))


def _is_mixture(section: type[DataSection], sources: Any) -> bool:
    """Tells `data.sources` from a key of that name which a user's task defines."""
    if section.model_config.get("extra") == "allow":  # the task was not imported
        return isinstance(sources, dict) and all(isinstance(own, dict) for own in sources.values())
    defined = section.model_fields["sources"].annotation
    return sources is not None and defined == _built_in_base(section).model_fields["sources"].annotation


def _named_maps(sources: Any, document: Document) -> dict[str, dict[str, Any]]:
    key = ("data", "sources")
    if not (isinstance(sources, dict) and sources):
        raise document.error(key, "expected a map from each source's name to its keys, as {chats: {train: FILE}}.")
    if len(sources) > MOST_SOURCES:
        raise document.error(key, f"there are {len(sources):,} sources, and the limit is {MOST_SOURCES}.")
    for name, own in sources.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            problem = "Use up to 64 letters, digits, spaces and _ + -, starting with a letter or digit."
            raise document.error(key, f"{quoted(name)} cannot be part of a key and of a metric's name. {problem}")
        if not isinstance(own, dict):
            raise document.error((*key, name), f"expected a map such as {{train: FILE}}, found {quoted(own)}.")
    return sources


def _checked_source(
    data: DataSection, shared: dict[str, Any], name: str, own: dict[str, Any], document: Document
) -> DataSource:
    """Returns a source with its own keys as typed values. `shared` are the plain values that `data` was made of."""
    section, key = type(data), ("data", "sources", name)
    weight = checked(DataSource, own, document, key).weight
    own = {each: value for each, value in own.items() if each != "weight"}
    _check_are_keys_of_a_source(section, own, key, document)
    inherited = {each: value for each, value in shared.items() if each not in keys_not_inherited(own)}
    has_train = own.get("train") is not None
    keys = checked(section, inherited | own | ({} if has_train else _ANY_TRAIN), document, key)
    if not (has_train or (weight == 0 and keys.val)):
        advice = "A source that is only validated has `val` and `weight: 0` instead."
        raise document.error((*key, "train"), f"this key is required. {advice}")
    for each in section.shape_keys:
        columns, others = getattr(keys, each), getattr(data, each)
        if (count := _column_count(columns)) != (wanted := _column_count(others)):
            raise document.error(
                (*key, each),
                f"the number of its columns is {count} here and {wanted} in the other data. They share one model, so "
                "give every source as many.",
            )
        if count > 1 and columns != others and set(columns) == set(others):
            problem = f"the other data has these columns in the order {listed(others)}. The model goes by their places"
            raise document.error((*key, each), f"{problem}, so use that order here too.")
    typed = dict(keys)
    return DataSource(weight=weight, **{each: typed[each] for each in own if has_train or each != "train"})


def _check_are_keys_of_a_source(section: type[DataSection], own: dict[str, Any], key: Key, document: Document) -> None:
    """Refuses the keys of the whole run and a misspelt `weight`. The section itself refuses any other unknown key."""
    known, is_strict = section.model_fields, section.model_config.get("extra") != "allow"
    for each in own:
        if (
            is_strict
            and each not in known
            and difflib.get_close_matches(str(each), ["weight", *known], n=1) == ["weight"]
        ):
            raise document.error((*key, each), "unknown key. Did you mean 'weight'?")
        if each in run_keys(section) and each in known:
            is_users = each not in _built_in_base(section).model_fields
            advice = f" If only stream() reads it, name it in {section.__name__}.source_keys." if is_users else ""
            raise document.error((*key, each), f"this key has one value for the run. Move it to data.{each}.{advice}")


def _column_count(columns: str | list[str] | None) -> int:
    return len(columns) if isinstance(columns, list) else int(columns is not None)
