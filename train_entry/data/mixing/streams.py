"""One split of all sources as a single stream, which is theirs end to end."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from train_entry.config.mixture import NO_SOURCE
from train_entry.data.labels.label_set import LabelSet
from train_entry.data.memos import cache_key
from train_entry.data.reading import Reading
from train_entry.data.streams import Examples, Stream, Survey
from train_entry.errors import InputError
from train_entry.storage import Location

T = TypeVar("T")
Relabel = Callable[[Any, Mapping[str, str]], Any]
"""A function that returns an example with each of its labels replaced by the name that a map gives it."""


class Mixture(Stream):
    """The examples of the `parts`, which are the sources' streams by name. No chunk has examples of two.

    The sources may number their labels differently. So with their `label_sets`, the examples hold the labels' names.
    """

    def __init__(self, parts: Mapping[str, Stream], label_sets: Mapping[str, LabelSet], relabel: Relabel) -> None:
        first = next(iter(parts.values()))
        super().__init__(first.source)
        self.parts = parts
        self.labels = LabelSet.union(list(label_sets.values()))
        self._relabel = relabel
        self._label_names = {
            name: dict(labels.names)
            for name, labels in label_sets.items()
            if any(written != label for written, label in labels.names.items())
        }
        self._memos = first.source.memos.beside(self.key)

    @property
    def key(self) -> str | None:
        keys = [[part.key, self._label_names.get(name)] for name, part in self.parts.items()]
        return cache_key("mixture", keys) if all(key for key, _ in keys) else None

    @functools.cached_property
    def survey(self) -> Survey:
        surveys = [part.survey for part in self.parts.values()]
        blocks = [size for survey in surveys for size in survey.blocks]
        return Survey(blocks, dict(self.labels.written), sum(survey.unlabelled for survey in surveys))

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        for name, part in self.parts.items():
            if chosen < len(part):
                names = self._label_names.get(name)
                return self._relabel(part[chosen], names) if names else part[chosen]
            chosen -= len(part)

    def start(self) -> tuple[Reading, Iterator[Any]]:
        reading = _ReadingOfParts()

        def examples() -> Iterator[Any]:
            for name, part in self.parts.items():
                reading.current, own = part.start()
                names = self._label_names.get(name)
                with naming_source(name):
                    yield from (self._relabel(example, names) for example in own) if names else own

        return reading, examples()

    def remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        def of_unchanged_files() -> Any:
            value = compute()
            for part in self.parts.values():
                part.source.check_unchanged()
            return value

        return self._memos.get(name, of_unchanged_files)

    def publish(self, cache: Location) -> None:
        self._memos.publish(cache)
        for part in self.parts.values():
            part.publish(cache)

    def chunk_sizes(self, blocks: int) -> list[int]:
        return [size for part in self.parts.values() for size in part.chunk_sizes(blocks)]


class _ReadingOfParts(Reading):
    """A pass over a mixture, whose open files are those of the source that it has reached."""

    current = Reading()

    def check_unchanged(self, urls: Sequence[str] | None = None) -> None:
        self.current.check_unchanged(urls)


def by_source(examples: Examples) -> Mapping[str, Examples]:
    """Returns the parts of a mixture by name, and any other examples as one part that belongs to no source."""
    return examples.parts if isinstance(examples, Mixture) else {NO_SOURCE: examples}


def sources_of_chunks(examples: Stream, blocks: int) -> list[str]:
    """Returns the source of each chunk of so many blocks."""
    parts = examples.parts if isinstance(examples, Mixture) else {NO_SOURCE: examples}
    return [name for name, part in parts.items() for _ in part.chunk_sizes(blocks)]


def map_sources(examples: Examples, function: Callable[[str, Examples], T]) -> dict[str, T]:
    """Returns what `function` makes of each source's name and examples. Its errors name the source."""
    results = {}
    for name, own in by_source(examples).items():
        with naming_source(name):
            results[name] = function(name, own)
    return results


@contextlib.contextmanager
def naming_source(name: str) -> Iterator[None]:
    """Puts a source's key before the message of an `InputError`, or into the data key with which that starts."""
    try:
        yield
    except InputError as error:
        key, message = f"data.sources.{name}", str(error)
        if name != NO_SOURCE and not message.startswith("data.sources"):
            starts_with_key = re.match(r"data\.(?!max_)\w+: ", message)
            error.args = (key + message.removeprefix("data") if starts_with_key else f"{key}: {message}",)
        raise
