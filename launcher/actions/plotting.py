"""Draws a run's curves as a picture."""

import contextlib
import importlib.util
import io
import math
from collections.abc import Iterator
from typing import Any

from train_entry.errors import InputError, missing_extra
from train_entry.runs.history import MetricRow
from train_entry.storage import Location

_FORMATS = ("png", "svg", "pdf")
_NOT_CURVES = ("step", "split", "examples", "tokens", "seconds")


def check_can_plot(file: Location) -> None:
    if file.name.rpartition(".")[2].lower() not in _FORMATS:
        raise InputError(f"--plot: name a file that ends in .png, .svg or .pdf, not {file.name}.")
    if not importlib.util.find_spec("matplotlib"):
        raise missing_extra("--plot", "plot")


@contextlib.contextmanager
def figure_for(file: Location, inches: tuple[float, float]) -> Iterator[Any]:
    """Yields a matplotlib figure, and then writes it in the format of the file's name."""
    check_can_plot(file)
    from matplotlib.figure import Figure

    figure, picture = Figure(figsize=inches, layout="constrained"), io.BytesIO()
    yield figure
    figure.savefig(picture, format=file.name.rpartition(".")[2].lower())
    file.write(picture.getvalue())


def plot(rows: list[MetricRow], file: Location) -> None:
    """Writes a picture with a panel for each metric, with training and validation together where both have it."""
    check_can_plot(file)
    if not rows:
        raise InputError("The run has no metrics to plot yet.")
    names = list(dict.fromkeys(name for row in rows for name in row if name not in _NOT_CURVES and "/" not in name))
    height = math.ceil(len(names) / 3)
    with figure_for(file, (13, 3.2 * height)) as figure:
        for position, name in enumerate(names, start=1):
            axes = figure.add_subplot(height, 3, position, xlabel="step")
            axes.set_title(name, parse_math=False)
            for split, style in (("train", "C0-"), ("val", "C1o-")):
                points = [
                    (row["step"], row[name]) for row in rows if row["split"] == split and row.get(name) is not None
                ]
                if points:
                    axes.plot(*zip(*points, strict=True), style, label=split, linewidth=1, markersize=4)
                    axes.legend()
