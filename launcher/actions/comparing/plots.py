"""Draws a comparison: validation curves across runs, or a score against a swept key."""

import statistics
from collections.abc import Sequence
from typing import Any

from launcher.actions.comparing.settings import Setting
from launcher.actions.runs.plotting import figure_for
from train_entry.console import printable
from train_entry.errors import InputError, quoted, suggestion
from train_entry.storage import Location

_PANEL_INCHES = (6.4, 4.0)
_LOG_SCALE_FROM = 50


def plot_curves(settings: Sequence[Setting], metrics: Sequence[str], file: Location) -> None:
    """Draws each setting's mean over its runs at each validation, with a band of one standard deviation."""
    histories = [[row for run in each.runs for row in run.iter_history() if row["split"] == "val"] for each in settings]
    are_named = len({setting.name for setting in settings}) == len(settings) and settings[0].name is not None
    with figure_for(file, (_PANEL_INCHES[0] * len(metrics), _PANEL_INCHES[1])) as figure:
        for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
            lines = {}
            for setting, rows in zip(settings, histories, strict=True):
                by_step: dict[int, list[float]] = {}
                for row in filter(lambda row: row.get(metric) is not None, rows):
                    by_step.setdefault(row["step"], []).append(row[metric])
                points = [(step, statistics.fmean(each), _spread(each)) for step, each in sorted(by_step.items())]
                if points:
                    lines[str(setting.name if are_named else setting.label)] = _draw(axes, points)
            _label_axes(axes, "step", f"val {metric}", lines)


def check_key_differs(settings: Sequence[Setting], key: str) -> None:
    if key not in (keys := dict.fromkeys(name for setting in settings for name in setting.keys)):
        raise InputError(f"--by: the runs do not differ in {quoted(key)}. {suggestion(key, keys)}")


def plot_against(
    settings: Sequence[Setting], rows: Sequence[dict[str, Any]], key: str, file: Location, is_sweep: bool
) -> None:
    """Draws a line for each variant and each value of the other swept keys. One without the key is horizontal."""
    metrics, values = list(rows[0]["scores"]), [each.keys[key] for each in settings if key in each.keys]
    are_numbers = all(type(value) in (int, float) for value in values)
    ticks = list(dict.fromkeys(map(str, values)))
    series: dict[str, list[tuple[Any, dict[str, Any]]]] = {}
    for setting, row in zip(settings, rows, strict=True):
        others = {name: value for name, value in setting.keys.items() if name != key}
        label = Setting(setting.name, others, [], 0).label if is_sweep else ""
        value = setting.keys.get(key)
        place = None if key not in setting.keys else value if are_numbers else ticks.index(str(value))
        series.setdefault(label, []).append((place, row["scores"]))
    with figure_for(file, (_PANEL_INCHES[0] * len(metrics), _PANEL_INCHES[1])) as figure:
        for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
            lines = {}
            for label, scored in series.items():
                points = [(at, each[metric]["mean"], each[metric]["std"] or 0) for at, each in scored]
                if points := [point for point in points if point[1] is not None]:
                    is_horizontal = points[0][0] is None
                    lines[label] = (
                        axes.axhline(points[0][1], color="grey", linestyle="--")
                        if is_horizontal
                        else _draw(axes, sorted(points))
                    )
            if not are_numbers:
                axes.set_xticks(range(len(ticks)), list(map(printable, ticks)))
            elif min(values) > 0 and max(values) / min(values) >= _LOG_SCALE_FROM:
                axes.set_xscale("log")
            elif all(type(value) is int for value in values):
                axes.locator_params("x", integer=True)
            _label_axes(
                axes, key, f"{rows[0]['split']} {metric}", {label: line for label, line in lines.items() if label}
            )


def _spread(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0


def _draw(axes: Any, points: Sequence[tuple[Any, float, float]]) -> Any:
    places, means, _ = zip(*points, strict=True)
    (line,) = axes.plot(places, means, "o-", markersize=4)
    lows, highs = ([mean + sign * spread for _, mean, spread in points] for sign in (-1, 1))
    axes.fill_between(places, lows, highs, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def _label_axes(axes: Any, x_label: str, y_label: str, lines: dict[str, Any]) -> None:
    axes.set_xlabel(printable(x_label), parse_math=False)
    axes.set_ylabel(printable(y_label), parse_math=False)
    axes.grid(alpha=0.3)
    legend = axes.legend(lines.values(), list(map(printable, lines)), fontsize="small").get_texts() if lines else []
    for text in [*legend, *(axes.get_xticklabels() if axes.get_xscale() == "linear" else ())]:
        text.set_parse_math(False)
