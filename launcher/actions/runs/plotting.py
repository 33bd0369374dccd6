"""Draws a run's curves as a picture."""

import contextlib
import importlib.util
import io
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from train_entry.errors import InputError, missing_extra
from train_entry.runs.history import MetricRow
from train_entry.storage import Location

_FORMATS = ("png", "svg", "pdf")
_NOT_CURVES = ("step", "split", "examples", "tokens", "seconds")
_STYLES = {"train": "C0-", "val": "C1o-"}
_MOST_POINTS = 20_000


class Curve:
    """The points of one line. A very long one keeps the lowest and highest of each stretch, and so its spikes."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []

    def add(self, step: int, value: float) -> None:
        if len(self.points) == _MOST_POINTS:
            first, last = self.points[0][0], self.points[-1][0]
            width = (last - first) // (_MOST_POINTS // 4) + 1
            stretches = [list(each) for _, each in itertools.groupby(self.points, lambda point: point[0] // width)]
            extremes = (choose(each, key=lambda point: point[1]) for each in stretches for choose in (min, max))
            self.points = sorted({self.points[0], *extremes})
        self.points.append((step, value))


def check_can_plot(file: Location) -> None:
    if file.name.rpartition(".")[2].lower() not in _FORMATS:
        raise InputError(f"--plot: name a file that ends in .png, .svg or .pdf, not {file.name}.")
    if not importlib.util.find_spec("matplotlib"):
        raise missing_extra("--plot", "plot")


@contextlib.contextmanager
def figure_for(file: Location, inches: tuple[float, float]) -> Iterator[Any]:
    """Yields a matplotlib figure, and then writes it in the format of the file's name. Call `check_can_plot` first."""
    from matplotlib.figure import Figure

    figure, picture = Figure(figsize=inches, layout="constrained"), io.BytesIO()
    yield figure
    figure.savefig(picture, format=file.name.rpartition(".")[2].lower())
    file.write(picture.getvalue())


def plot(rows: Iterable[MetricRow], file: Location) -> None:
    """Writes a picture with a panel for each metric, with training and validation together where both have it.

    A mixture's panels also have each source's validation.
    """
    check_can_plot(file)
    panels: defaultdict[str, defaultdict[str, Curve]] = defaultdict(lambda: defaultdict(Curve))
    for row in rows:
        for key, value in row.items():
            # Only a source has a loss. Other names with a slash, such as f1/person, are too many to draw.
            name, _, source = key.partition("/")
            if name not in _NOT_CURVES and (not source or f"loss/{source}" in row):
                curves = panels[name]
                if value is not None:
                    curves[f"{row['split']}/{source}" if source else row["split"]].add(row["step"], value)
    if not panels:
        raise InputError("The run has no metrics to plot yet.")
    height = math.ceil(len(panels) / 3)
    with figure_for(file, (13, 3.2 * height)) as figure:
        for position, (name, curves) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(height, 3, position, xlabel="step")
            axes.set_title(name, parse_math=False)
            of_sources = (f"C{2 + number % 8}.--" for number in itertools.count())
            for label, curve in curves.items():
                style = _STYLES.get(label) or next(of_sources)
                axes.plot(*zip(*curve.points, strict=True), style, label=label, linewidth=1, markersize=4)
                axes.legend()
