"""Picks a data set's files by their names. The `datasets` library gives the patterns of each split.

Its patterns are matched here, against a list of names. `datasets.load_dataset_builder` would ask the hub in every
process, report each load to another host, and follow any URL in a card.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

# Of formats that are equally common in a split, the earlier one is read.
_FORMATS = ("parquet", "arrow", "json", "csv", "tsv", "xlsx", "conllu", "conll", "txt")
_SYNONYMS = {"pq": "parquet", "feather": "arrow", "jsonl": "json", "ndjson": "json"}
_EXTENSION = re.compile(r"\.(\w+?)(\.(gz|zst|zstd|bz2|xz))?$")
_NOT_DATA = re.compile(r"(^|/)(\.|__[^/]*/|(config|state|dataset_(info|infos|dict))\.json$)")
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
_STARS_IN_A_NAME = re.compile(r"(?<=[^/])\*\*+|\*\*+(?=[^/])")


def matching(names: Sequence[str], pattern: str) -> list[str]:
    """Returns the names that a glob matches, in which `**` stands for any folders. A file of that very name wins."""
    from fsspec.utils import glob_translate

    if pattern in names:
        return [pattern]
    return list(filter(re.compile(glob_translate(_STARS_IN_A_NAME.sub("*", pattern))).match, names))


def data_names(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the names of the files that hold data, in a format that podtrain reads."""
    return tuple(name for name in names if _format(name) in _FORMATS and not _NOT_DATA.search(name))


def in_one_format(names: Sequence[str]) -> list[str]:
    """Returns the names in the commonest format, since a repository may hold the same rows in several."""
    counts = Counter(map(_format, names))
    commonest = max(_FORMATS, key=lambda each: counts[each])
    return [name for name in names if _format(name) == commonest]


@functools.lru_cache(maxsize=4)
def splits_by_name(names: tuple[str, ...]) -> dict[str, list[str]]:
    """Returns the sorted files of each split that their names show. It is empty if they show none."""
    shards = defaultdict(list)
    for shard in filter(None, map(_SHARD.fullmatch, names)):  # the library would refuse a split such as test-ood
        shards[shard[1]].append(shard[0])
    if shards:
        return dict(shards)
    # The public `get_data_patterns` takes only a file system, which it lists anew for each of some 80 patterns.
    from datasets.data_files import DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, DEFAULT_PATTERNS_SPLIT_IN_FILENAME

    for rule in (DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, DEFAULT_PATTERNS_SPLIT_IN_FILENAME):
        found = {split: {name for each in globs for name in matching(names, each)} for split, globs in rule.items()}
        if any(found.values()):
            return {str(split): sorted(files) for split, files in found.items() if files}
    return {}


def _format(name: str) -> str | None:
    match = _EXTENSION.search(name.lower())
    return _SYNONYMS.get(match[1], match[1]) if match else None
