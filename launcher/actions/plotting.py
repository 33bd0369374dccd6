"""Draws a run's curves as a picture."""

import io
import math

from train_entry.errors import InputError, missing_extra
from train_entry.runs.history import MetricRow
from train_entry.storage import Location

_FORMATS = ("png", "svg", "pdf")
_NOT_CURVES = ("step", "split", "examples", "tokens", "seconds")


def plot(rows: list[MetricRow], file: Location) -> None:
    """Writes a picture with a panel for each metric, with training and validation together where both have it."""
    kind = file.name.rpartition(".")[2].lower()
    if kind not in _FORMATS:
        raise InputError(f"--plot: name a file that ends in .png, .svg or .pdf, not {file.name}.")
    if not rows:
        raise InputError("The run has no metrics to plot yet.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise missing_extra("--plot", "plot") from None

    names = list(dict.fromkeys(name for row in rows for name in row if name not in _NOT_CURVES and "/" not in name))
    height = math.ceil(len(names) / 3)
    figure = Figure(figsize=(13, 3.2 * height), layout="constrained")
    for position, name in enumerate(names, start=1):
        axes = figure.add_subplot(height, 3, position, xlabel="step")
        axes.set_title(name, parse_math=False)
        for split, style in (("train", "C0-"), ("val", "C1o-")):
            points = [(row["step"], row[name]) for row in rows if row["split"] == split and row.get(name) is not None]
            if points:
                axes.plot(*zip(*points, strict=True), style, label=split, linewidth=1, markersize=4)
                axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format=kind)
    file.write(picture.getvalue())
