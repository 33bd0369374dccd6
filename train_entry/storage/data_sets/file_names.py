"""The rules by which the `datasets` library finds data files, and their splits, from their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

# Of formats that are equally common in a split, the earlier one is read.
_FORMATS = ("parquet", "arrow", "json", "csv", "tsv", "xlsx", "conllu", "conll", "txt")
_SYNONYMS = {"pq": "parquet", "feather": "arrow", "jsonl": "json", "ndjson": "json"}
_EXTENSION = re.compile(r"\.(\w+?)(\.(gz|zst|zstd|bz2|xz))?$")
_NOT_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_IN_FOLDER_NAME = r"(^|[-._ 0-9/])({})([-._ 0-9][^/]*)?/"
_IN_FILE_NAME = r"(^|[-._ 0-9/])({})[-._ 0-9][^/]*$"


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """Returns the names that a glob matches, in which `**` stands for any folders. The very name wins."""
    names = list(names)
    if pattern in names:
        return [pattern]
    parts = pattern.split("/")
    return [name for name in names if _matches(name.split("/"), parts)]


def data_names(names: Iterable[str]) -> list[str]:
    """Returns the names of files that hold data in a format that is read."""
    return [
        name
        for name in names
        if _format(name) in _FORMATS
        and name.rpartition("/")[2] not in _NOT_DATA
        and not re.search(r"(^|/)(\.|__[^/]*/)", name)
    ]


def in_one_format(names: Sequence[str]) -> list[str]:
    """Returns the names in the commonest format, as a repository may hold the same rows in several."""
    counts = Counter(map(_format, names))
    commonest = max(_FORMATS, key=lambda each: counts[each])
    return [name for name in names if _format(name) == commonest]


def splits_by_name(names: Sequence[str]) -> dict[str, list[str]]:
    """Returns each split's files, by the first rule that finds any: shards in `data/`, folders' names, files' names."""
    shards = defaultdict(list)
    for name in names:
        if match := _SHARD.fullmatch(name):
            shards[match[1]].append(name)
    if shards:
        return dict(shards)
    for rule in (_IN_FOLDER_NAME, _IN_FILE_NAME):
        found = {split: [n for n in names if re.search(rule.format(words), n)] for split, words in _KEYWORDS.items()}
        if any(found.values()):
            return {split: files for split, files in found.items() if files}
    return {}


def _format(name: str) -> str | None:
    match = _EXTENSION.search(name.lower())
    return _SYNONYMS.get(match[1], match[1]) if match else None


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Follows every place in the pattern that the parts so far can have reached, so that `**` never backtracks."""
    pattern = [*pattern, "*"] if pattern[-1] == "**" else pattern
    reached = {0}
    for part in parts:
        for at, piece in enumerate(pattern):
            if at in reached and piece == "**":
                reached.add(at + 1)
        reached = {
            at if pattern[at] == "**" else at + 1
            for at in reached
            if at < len(pattern) and fnmatchcase(part, pattern[at])
        }
    return len(pattern) in reached
