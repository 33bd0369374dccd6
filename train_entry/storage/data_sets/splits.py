"""Finds the split of a data set that a location names: its files, the files that describe it, and its labels."""

import glob
import posixpath
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from train_entry.errors import InputError, first_line, listed, quoted
from train_entry.storage import Location
from train_entry.storage.data_sets.address import DataLocation, HubAddress, folder_and_choice
from train_entry.storage.data_sets.descriptions import (
    CARD,
    Config,
    Info,
    SavedSplits,
    SavedState,
    read_card,
    read_json,
)
from train_entry.storage.data_sets.file_names import data_names, in_one_format, matching, splits_by_name
from train_entry.storage.data_sets.repository import Folder, HubSnapshot, Repository

_STATE, _SPLITS, _INFO, _OLD_INFOS = "state.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json"
_MARKER_FILES = (CARD, _OLD_INFOS, ".gitattributes")
_VALIDATION = ("validation", "valid", "dev", "val")
_CONVERTED = "refs/convert/parquet"


@dataclass(frozen=True)
class DataSplit:
    """One split of a data set. Files are given by their names in `repository`."""

    repository: Repository
    data: list[str]
    """The files with the rows, in their order."""
    descriptions: list[str]
    """The other files that were needed to find those, or that name the labels."""
    class_labels: dict[str, list[str]]
    """The names of the labels, by column."""
    loader_options: dict[str, Any] = field(default_factory=dict)
    """What the card's config tells the loader of the `datasets` library, such as `filters` or `sep`."""


def find_split(location: Location) -> DataSplit | None:
    """Returns the split that a location names, or None if it names no data set. It fetches no data file."""
    key = location.split if isinstance(location, DataLocation) else None
    if address := HubAddress.of(location):
        hub = HubSnapshot(location, address)
        prefix = f"{address.path}/" if address.path else ""
        if prefix and not any(name.startswith(prefix) for name in hub.names):
            return None
        return _SplitFinder(location, hub, prefix, key, address.choice).split()
    kind = location.kind()
    root, choice = (location, "") if kind else folder_and_choice(location)
    if (kind if root is location else root.kind()) != "directory":
        return None
    folder = Folder(root)
    if not any(map(folder.has, (_STATE, _SPLITS, *_MARKER_FILES))):
        return None
    return _SplitFinder(location, folder, "", key, choice).split()


def fetch_if_on_hub(location: Location) -> Location:
    """Fetches the files that a path or glob on the hub matches, and returns that path or glob in the hub's cache.

    Any other location is returned as it is. Either file of a pair of token files, or their prefix, stands for both.
    """
    address = HubAddress.of(location)
    if address is None:
        return location
    if address.choice:
        raise InputError(f"{location}: {address.path} is no folder, so it has no splits. Remove #{address.choice}.")
    hub = HubSnapshot(location, address)
    found = matching(hub.names, address.path)
    prefixes = [name[:-4] for name in found if name.endswith((".bin", ".idx"))] if found else [address.path]
    pairs = {prefix + suffix for prefix in prefixes for suffix in (".bin", ".idx", ".meta.json")}
    names = sorted(pairs.intersection(hub.names).union(found))
    if not names:
        raise InputError(f"{location} does not exist. The repository has: {listed(hub.names)}.")
    return hub.fetch(names) / address.path


@dataclass(frozen=True)
class _SplitFinder:
    """Finds one split among the files whose names start with `prefix`."""

    location: Location
    repository: Repository
    prefix: str
    key: str | None
    choice: str
    """What follows the `#`: a split, a config, or config/split."""

    def split(self) -> DataSplit:
        if self.repository.has(index := self.prefix + _SPLITS):
            name = self._pick(read_json(self.repository, index, SavedSplits).splits, self.choice)
            return self._saved(f"{self.prefix}{name}/", [index])
        if self.repository.has(self.prefix + _STATE):
            if self.choice:
                raise self._error(f"this is one saved Dataset, which has no splits. Remove #{self.choice}.")
            return self._saved(self.prefix, [])
        return self._published()

    def _saved(self, prefix: str, descriptions: list[str]) -> DataSplit:
        """Returns the `Dataset` that `save_to_disk` wrote under `prefix`."""
        if not self.repository.has(prefix + _STATE):
            raise self._error(f"{prefix}{_STATE} does not exist. Copy the whole folder.")
        state = read_json(self.repository, prefix + _STATE, SavedState)
        if state.indices:
            raise self._error("an old version of datasets saved its order apart. Load it and save it again.")
        if not state.shards:
            raise self._error("it has no rows.")
        descriptions, labels = [*descriptions, prefix + _STATE], {}
        if self.repository.has(info := prefix + _INFO):
            descriptions.append(info)
            labels = read_json(self.repository, info, Info).class_labels()
        return DataSplit(self.repository, [prefix + shard.filename for shard in state.shards], descriptions, labels)

    def _published(self) -> DataSplit:
        """Returns the split of a repository, by its card or else by its files' names."""
        card = read_card(self.repository)
        configs = [] if self.prefix else card.configs or self._converted_configs()
        config, asked = self._pick_config(configs or [Config(config_name="default", data_dir=self.prefix)])
        splits = self._splits_of(config)
        # A folder within a repository is named like a file: if it has no splits, any key reads all of it.
        is_whole = bool(self.prefix) and len(splits) == 1 and not asked and "" in splits
        splits = {name or "train": files for name, files in splits.items()}
        name = "train" if is_whole else self._pick(splits, asked, config.config_name if len(configs) > 1 else "")
        if not splits[name]:
            patterns = listed(config.patterns()[name])
            raise self._error(f"{CARD} puts the split {name} in {patterns}, where there is no data file that is read.")

        markers = [name for name in _MARKER_FILES if self.repository.has(name)]
        infos = {info.config_name or "default": info for info in card.dataset_info}
        if not infos and _OLD_INFOS in markers:
            infos = read_json(self.repository, _OLD_INFOS, dict[str, Info])
        info = infos.get(self.prefix.rstrip("/") or config.config_name)
        if info is None and len(infos) == 1 and len(configs) <= 1:
            (info,) = infos.values()
        # An uploaded copy is recognised as a data set only if it has one of the marker files.
        descriptions = [name for name in markers if name != ".gitattributes"] or markers
        labels, options = (info or Info()).class_labels(), config.model_extra or {}
        return DataSplit(self.repository, in_one_format(splits[name]), descriptions, labels, options)

    def _converted_configs(self) -> list[Config]:
        """Returns the configs of the hub's own Parquet copy, which has no card, and a folder config/split for each."""
        if not (isinstance(self.repository, HubSnapshot) and self.repository.address.revision == _CONVERTED):
            return []
        configs: dict[str, Config] = {}
        for folder in dict.fromkeys(map(posixpath.dirname, data_names(self.repository.names))):
            name, _, split = folder.rpartition("/")
            files: dict[str, Any] = {"split": split, "path": f"{glob.escape(folder)}/*"}
            configs.setdefault(name, Config(config_name=name)).data_files.append(files)
        return list(configs.values())

    def _pick_config(self, configs: list[Config]) -> tuple[Config, str]:
        """Returns the chosen config, and the rest of the choice, which names a split or is empty."""
        by_name = {config.config_name: config for config in configs}
        if self.choice in by_name:
            return by_name[self.choice], ""
        name, _, split = self.choice.rpartition("/")
        if name in by_name:
            return by_name[name], split
        defaults = [each for each in configs if len(configs) == 1 or each.default or each.config_name == "default"]
        if name or len(defaults) != 1:
            problem = f"it has no config {quoted(name or split)}" if self.choice else "it has several configs"
            raise self._error(f"{problem}. End the path with one of: {listed((f'#{each}' for each in by_name), 30)}.")
        return defaults[0], split

    def _splits_of(self, config: Config) -> dict[str, list[str]]:
        """Returns each split's files. Where nothing names a split, all files are under the empty name."""
        folder = "" if (normal := posixpath.normpath(config.data_dir)) == "." else f"{normal}/"
        names = data_names(name.removeprefix(folder) for name in self.repository.names if name.startswith(folder))
        if not names:
            raise self._no_data()
        try:
            patterns = config.patterns()
        except ValueError as error:
            raise self._error(f"the data_files in {CARD} cannot be read. {first_line(error)}") from None
        splits = {
            split: list(dict.fromkeys(name for each in globs for name in matching(names, posixpath.normpath(each))))
            for split, globs in patterns.items()
        }
        splits = splits or splits_by_name(names) or {"": list(names)}
        return {split: [folder + name for name in files] for split, files in splits.items()}

    def _pick(self, splits: Collection[str], asked: str, config: str = "") -> str:
        """Returns the split that was asked for, or else the key's, or else the only one."""
        wanted = asked or self.key
        if not wanted and len(splits) == 1:
            return next(iter(splits))
        for name in (wanted, *_VALIDATION) if wanted in _VALIDATION else (wanted,):
            if name in splits:
                return str(name)
        choices = listed((f"#{config}/{name}" if config else f"#{name}" for name in splits), 30)
        problem = f"it has no split {quoted(wanted)}" if wanted else "it has several splits"
        other = " Or set data.val_fraction in place of data.val." if not asked and self.key == "val" else ""
        raise self._error(f"{problem}. End the path with one of: {choices}.{other}")

    def _no_data(self) -> InputError:
        if any(name.endswith(".py") and "/" not in name for name in self.repository.names):
            return self._error(
                "it has a loading script and no data files, and scripts are not run. Use a copy that has the data, "
                f"such as hf://datasets/owner/name@{_CONVERTED}, or save it with save_to_disk."
            )
        return self._error("it is a folder with no Parquet, Arrow, JSON, CSV or text files. Name a file or a pattern.")

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self.location}: {problem}")
