"""Reads the files in which a data set describes itself: its card (`README.md`), and those of `save_to_disk`."""

import functools
import re
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from train_entry.errors import InputError, first_line
from train_entry.storage.data_sets.repository import Repository

T = TypeVar("T")

CARD = "README.md"

_MAX_BYTES = 16 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_WRAPPERS = ("feature", "dtype", "sequence", "list", "large_list", "class_label")
_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value] if value else [])
_Name = Annotated[str, Field(pattern=r"^[^./][^/]*$")]


class Config(BaseModel):
    """One of the subsets that a card lists. Without `data_files`, the files' names give its splits.

    Its other keys are options for the loader of the `datasets` library.
    """

    model_config = ConfigDict(extra="allow")

    config_name: str
    data_dir: str = ""
    data_files: Annotated[list[str | dict[str, str | list[str]]], _AS_LIST] = []
    default: bool = False

    def patterns(self) -> dict[str, list[str]]:
        """Returns the patterns that `data_files` gives for each split."""
        from datasets.data_files import sanitize_patterns

        patterns: dict[str, list[str]] = {}
        for entry in self.data_files:  # one at a time, since the library refuses a split that is listed twice
            for split, paths in sanitize_patterns([entry]).items():
                patterns.setdefault(split, []).extend(paths)
        return patterns


class Info(BaseModel):
    """The description of one config's columns. `features` is a list in a card, and a map in a JSON file."""

    config_name: str | None = None
    features: Any = None

    def class_labels(self) -> dict[str, list[str]]:
        """Returns the names of the labels of each ClassLabel column, also one that holds a sequence of labels."""
        features = self.features
        if isinstance(features, list):
            features = {str(each.get("name")): each for each in features if isinstance(each, dict)}
        if not isinstance(features, dict):
            return {}
        return {column: names for column, feature in features.items() if (names := class_label_names(feature))}


class Card(BaseModel):
    """The keys in the YAML header of a card that say where the data is, and what its labels mean."""

    configs: Annotated[list[Config], _AS_LIST] = []
    dataset_info: Annotated[list[Info], _AS_LIST] = []


class Shard(BaseModel):
    filename: _Name


class SavedState(BaseModel):
    """The `state.json` of a saved `Dataset`."""

    shards: list[Shard] = Field(alias="_data_files")
    indices: Any = Field(default=None, alias="_indices_data_files")


class SavedSplits(BaseModel):
    """The `dataset_dict.json` of a saved `DatasetDict`."""

    splits: list[_Name]


def read_json(repository: Repository, name: str, kind: type[T]) -> T:
    """Returns a JSON file's content as a `kind`."""
    try:
        return TypeAdapter(kind).validate_json(_content(repository, name).removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise InputError(
            f"{repository.root / name} is not as the datasets library writes it ({_problem(error)}). Save it again."
        ) from None


def read_card(repository: Repository) -> Card:
    """Returns the repository's card, which is empty if there is no `README.md` or it has no header."""
    text = _content(repository, CARD).decode("utf-8-sig", "replace") if repository.has(CARD) else ""
    header = _FRONT_MATTER.match(text)
    try:
        return _parsed_card(header[1]) if header else Card()
    except (yaml.YAMLError, ValidationError, RecursionError) as error:
        problem = _problem(error) if isinstance(error, ValidationError) else first_line(error)
        raise InputError(
            f"{repository.root / CARD}: its YAML header cannot be read ({problem}). Mend it, or name the files."
        ) from None


def _content(repository: Repository, name: str) -> bytes:
    (file,) = repository.files([name])
    if file.size() > _MAX_BYTES:
        raise InputError(f"{repository.root / name} is over the limit of {_MAX_BYTES >> 20} MiB.")
    return file.read()


@functools.lru_cache(maxsize=4)
def _parsed_card(header: str) -> Card:
    """Parses a card's header once. One with hundreds of configs takes seconds, and each key asks several times."""
    return Card.model_validate(yaml.load(header, _CardLoader) or {})


class _CardLoader(yaml.BaseLoader):
    """The YAML reader that keeps every scalar but null as text, so that the labels `no` and `1` stay as written."""

    def construct_scalar(self, node: Any) -> Any:
        return "" if node.value in ("null", "~") and not node.style else super().construct_scalar(node)


def _problem(error: ValidationError) -> str:
    first = error.errors(include_input=False)[0]
    return ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))


def class_label_names(feature: Any) -> list[str] | None:
    """Returns the names of a ClassLabel feature, or of a sequence of them, as JSON or a card's YAML describes it.

    `datasets.Features` would refuse a whole card for one column of a type that it does not know.
    """
    if isinstance(feature, list) and len(feature) == 1:
        return class_label_names(feature[0])
    if not isinstance(feature, dict):
        return None
    names = feature.get("names")
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if isinstance(names, list):
        return list(map(str, names)) if all(isinstance(name, str | int) for name in names) else None
    return next((class_label_names(feature[key]) for key in _WRAPPERS if key in feature), None)
