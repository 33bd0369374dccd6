"""Writes a comparison's rows as text, CSV, Markdown or LaTeX. Names and keys stay text in each."""

import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from launcher.actions.comparing.runs import table_cell
from launcher.actions.comparing.scores import CONFIDENCE
from train_entry.console import print_columns, printable
from train_entry.storage.spreadsheets import csv_text

Row = dict[str, Any]
Column = list[Any]
"""A heading, followed by a cell for each row."""

_LATEX = {each: f"\\{each}" for each in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the end of a row, these would be taken for its options.
    "[": "{[}",
    "*": "{*}",
}


def print_table(rows: Sequence[Row], heading: str, table_format: str) -> None:
    """Prints the table on stdout. `heading` is that of the column of names."""
    if table_format == "text":
        print_columns(list(zip(*_names(rows, heading, _one_line), *_figures(rows), strict=True)))
    else:
        writers = {"csv": as_csv, "markdown": as_markdown, "latex": as_latex}
        sys.stdout.write(writers[table_format](rows, heading))


def as_csv(rows: Sequence[Row], heading: str) -> str:
    """Returns the table as CSV, in which each figure has a column of its own and all its digits."""
    columns: list[Column] = [["runs", *(len(row["runs"]) for row in rows)]]
    for metric in rows[0]["scores"]:
        scores = [row["scores"][metric] for row in rows]
        title = printable(f"{rows[0]['split']} {metric}")
        columns += [[f"{title} {name}", *(each[name] for each in scores)] for name in ("mean", "std")]
        if any("difference" in each for each in scores):
            lows, highs = zip(*(each.get("interval") or (None, None) for each in scores), strict=True)
            columns.append([f"{title} difference", *(each.get("difference") for each in scores)])
            columns += [[f"{title} low", *lows], [f"{title} high", *highs]]
    return csv_text(zip(*_names(rows, heading, _printable_cell), *columns, strict=True))


def as_markdown(rows: Sequence[Row], heading: str) -> str:
    names = [[":--", *column] for column in _names(rows, heading, _markdown)]
    figures = [["--:", _markdown(title), *cells] for title, *cells in _figures(rows)]
    rule, header, *body = zip(*names, *figures, strict=True)
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *body))


def as_latex(rows: Sequence[Row], heading: str) -> str:
    """Returns the table as a LaTeX tabular, which needs the package booktabs."""
    names = _names(rows, heading, _latex)
    figures = [[_latex(title), *map(_latex_figure, cells)] for title, *cells in _figures(rows)]
    header, *body = (" & ".join(line) + r" \\" for line in zip(*names, *figures, strict=True))
    begin = rf"\begin{{tabular}}{{{'l' * len(names)}{'r' * len(figures)}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _names(rows: Sequence[Row], heading: str, written: Callable[[Any], Any]) -> list[Column]:
    """Returns the columns that tell the rows apart, with each cell `written` for one format."""
    keys = dict.fromkeys(key for row in rows for key in row["keys"])
    columns = [[key, *(row["keys"].get(key) for row in rows)] for key in keys]
    if rows[0]["name"] is not None or not keys:
        columns.insert(0, [heading, *(row["name"] for row in rows)])
    return [list(map(written, column)) for column in columns]


def _figures(rows: Sequence[Row]) -> list[Column]:
    """Returns the columns of run counts and rounded scores."""
    columns = [["runs", *map(_count, rows)]]
    for metric in rows[0]["scores"]:
        scores = [row["scores"][metric] for row in rows]
        decimals = _decimals(scores)
        columns.append([_one_line(f"{rows[0]['split']} {metric}"), *(_mean(each, decimals) for each in scores)])
        if any("difference" in each for each in scores):
            columns.append([f"difference [{CONFIDENCE:.0%}]", *(_difference(each, decimals) for each in scores)])
    return columns


def _one_line(value: Any) -> str:
    text = (
        json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else table_cell(value, digits=4)
    )
    return printable(re.sub(r"\s+", " ", str(text)))


def _printable_cell(value: Any) -> Any:
    """Returns a CSV cell without control characters, since stdout may be a terminal."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return printable(value) if isinstance(value, str) else value


def _count(row: Row) -> str:
    count = len(row["runs"])
    return str(count) if count >= row["planned"] else f"{count} of {row['planned']}"


def _decimals(scores: Sequence[Row]) -> int:
    """Returns the decimals that give the column's largest mean three digits, and at least one decimal."""
    largest = max((abs(each["mean"]) for each in scores if each["mean"]), default=0.5)
    return max(1, 2 - math.floor(math.log10(largest))) if largest != 1 else 3


def _mean(score: Row, decimals: int) -> str:
    if score["mean"] is None:
        return "-"
    return f"{score['mean']:.{decimals}f}" + ("" if score["std"] is None else f" ± {score['std']:.{decimals}f}")


def _difference(score: Row, decimals: int) -> str:
    if "difference" not in score:
        return "-"
    bounds = ", ".join(f"{bound:+.{decimals}f}" for bound in score["interval"] or ())
    return f"{score['difference']:+.{decimals}f}" + (f" [{bounds}]" if bounds else "")


def _markdown(value: Any) -> str:
    return re.sub(r"[\\`*_\[\]<>|~$&]", r"\\\g<0>", _one_line(value))


def _latex(value: Any) -> str:
    return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(character, character) for character in _one_line(value)))


def _latex_figure(text: str) -> str:
    if text == "-" or " of " in text:
        return text
    return "$" + text.replace("±", r"\pm").replace(" [", r"\ [") + "$"
