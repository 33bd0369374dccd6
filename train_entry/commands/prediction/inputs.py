"""Checks that a prediction's model and data keep the same content, from its plan to its last part."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from train_entry.commands.models import FoundModel
from train_entry.config.document import dotted
from train_entry.config.mixture import split_of_key
from train_entry.config.section import DataPath, ModelPath, paths_in
from train_entry.data.reading import Reading
from train_entry.data.streams import Stream
from train_entry.errors import InputError
from train_entry.runs.folder import BASE_MODELS
from train_entry.runs.starting.identity import content_digest, data_identity, input_files, model_identity
from train_entry.storage import Location
from train_entry.storage.data_sets.address import is_hub_data

# An adapter's own files hold the digest of its base. People keep predictions and logs in a downloaded folder, and a
# peer in the same pod may still be fetching a file.
_NOT_MODEL_FILES = re.compile(rf"{BASE_MODELS}/.*|.*\.parts/.*|.*\.(jsonl|ndjson|csv|tsv|parquet|log|out|err|tmp)")


def paths_to_predict(found: FoundModel) -> list[DataPath]:
    """Returns the paths that hold the rows. Parallel files have several, and a task of the user's own may have none."""
    value = found.data or [getattr(keys, found.split) or keys.train for keys in found.sections_read().values()]
    return [named.path for named in paths_in(value) if isinstance(named.path, DataPath)]


def input_identities(found: FoundModel) -> dict[str, Any]:
    """Returns the digests of the model and the data, under the names that an error message uses."""
    identities = {
        "The model": _model_identity(found),
        "The data": [data_identity(path, "--data") for path in paths_to_predict(found)],
    }
    for named in found.experiment.inputs() if found.experiment.has_own_task else ():
        if isinstance(named.path, DataPath) and not split_of_key(named.key):
            identities[dotted(named.key)] = data_identity(named.path, dotted(named.key))
    return identities


class PlannedExamples:
    """The examples that a worker predicts, with the checks that their files have not changed since the plan."""

    def __init__(self, found: FoundModel) -> None:
        self._found = found
        paths = [path for path in paths_to_predict(found) if not is_hub_data(path)]
        # The versions come before the reading and the digests, so a file that is changed and put back shows too.
        self.reading = Reading(
            {file.url: (file, file.version()) for path in paths for file in input_files(path, "--data")}
        )
        """The versions of the files from which examples were read so far."""
        self.examples = found.examples(labelled=False)
        self._count = len(self.examples)

    def check_matches_plan(self, planned: dict[str, Any], rows: int, parts_folder: Location) -> None:
        """Raises `InputError` unless the inputs have the `planned` identities, and give so many rows."""
        advice = f"Put it back to go on, or remove {parts_folder} to start again."
        for name, identity in input_identities(self._found).items():
            if identity != planned.get(name):
                raise InputError(f"{name} is not what it was when this prediction began. {advice}")
        self.reading.check_unchanged()
        if self._count != rows:
            raise InputError(f"The data now has {self._count:,} rows, and had {rows:,}. {advice}")

    def in_ranges(self, ranges: Iterable[range]) -> Iterator[list[Any]]:
        """Yields the examples of each range, in one pass. The ranges must rise."""
        # A stream knows which of its files are open, and has checked each of the others as it closed it.
        if isinstance(self.examples, Stream) and self.examples.key:
            self.reading, unread = self.examples.start()
        else:
            unread = iter(self.examples)
        passed = 0
        for rows in ranges:
            yield list(itertools.islice(unread, rows.start - passed, rows.stop - passed))
            passed = rows.stop


def _model_identity(found: FoundModel) -> dict[str, str]:
    if isinstance(found.source, ModelPath):
        return model_identity(found.source, found.card.revisions, "--model")
    folder = Location(str(found.source))
    names = sorted(name for name in folder.walk() if not _NOT_MODEL_FILES.fullmatch(name))
    return {"content": content_digest([folder / name for name in names])}
