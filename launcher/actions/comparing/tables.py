"""Writes a comparison's rows as text, CSV, Markdown or LaTeX. Names and keys stay text in each."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from launcher.actions.comparing.runs import table_cell
from launcher.actions.comparing.scores import CONFIDENCE
from train_entry.console import printable
from train_entry.storage.spreadsheets import csv_text

Row = dict[str, Any]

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


def as_cells(rows: Sequence[Row], heading: str) -> tuple[list[list[str]], list[list[str]]]:
    """Returns a table under its header, in two halves: what names each row, and its figures."""
    names = [[_one_line(cell) for cell in line] for line in _names(rows, heading)]
    figures = [["runs"], *([_count(row)] for row in rows)]
    for metric in rows[0]["scores"]:
        scores = [row["scores"][metric] for row in rows]
        decimals = _decimals(scores)
        columns = [[_one_line(f"{rows[0]['split']} {metric}"), *(_mean(each, decimals) for each in scores)]]
        if any("difference" in each for each in scores):
            columns.append([f"difference [{CONFIDENCE:.0%}]", *(_difference(each, decimals) for each in scores)])
        figures = [[*line, *cells] for line, *cells in zip(figures, *columns, strict=True)]
    return names, figures


def as_text(rows: Sequence[Row], heading: str) -> list[list[str]]:
    return [names + figures for names, figures in zip(*as_cells(rows, heading), strict=True)]


def as_csv(rows: Sequence[Row], heading: str) -> str:
    """Returns the table as CSV, in which each figure has a column of its own and all its digits."""
    header, *lines = _names(rows, heading)
    header += ["runs"]
    lines = [[*line, len(row["runs"])] for line, row in zip(lines, rows, strict=True)]
    for metric in rows[0]["scores"]:
        scores = [row["scores"][metric] for row in rows]
        columns = [
            "mean",
            "std",
            *(["difference", "low", "high"] if any("difference" in each for each in scores) else []),
        ]
        header += [f"{rows[0]['split']} {metric} {column}" for column in columns]
        for line, each in zip(lines, scores, strict=True):
            low, high = each.get("interval") or (None, None)
            line += [(each | {"low": low, "high": high}).get(column) for column in columns]
    return csv_text([map(_printable_cell, line) for line in (header, *lines)])


def as_markdown(rows: Sequence[Row], heading: str) -> str:
    names, figures = as_cells(rows, heading)
    lines = [[*map(_markdown, own), *more] for own, more in zip(names, figures, strict=True)]
    lines[0] = [*map(_markdown, names[0] + figures[0])]
    lines.insert(1, [":--"] * len(names[0]) + ["--:"] * len(figures[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_latex(rows: Sequence[Row], heading: str) -> str:
    """Returns the table as a LaTeX tabular, which needs the package booktabs."""
    names, figures = as_cells(rows, heading)
    lines = [[*map(_latex, own), *map(_latex_figure, more)] for own, more in zip(names, figures, strict=True)]
    header, *body = (" & ".join(line) + r" \\" for line in [[*map(_latex, names[0] + figures[0])], *lines[1:]])
    begin = rf"\begin{{tabular}}{{{'l' * len(names[0])}{'r' * len(figures[0])}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _names(rows: Sequence[Row], heading: str) -> list[list[Any]]:
    keys = list(dict.fromkeys(key for row in rows for key in row["keys"]))
    table = [[heading, *keys], *([row["name"], *(row["keys"].get(key) for key in keys)] for row in rows)]
    return table if rows[0]["name"] is not None or not keys else [line[1:] for line in table]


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


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~$&]", r"\\\g<0>", text)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(character, character) for character in text))


def _latex_figure(text: str) -> str:
    if text == "-" or " of " in text:
        return text
    return "$" + text.replace("±", r"\pm").replace(" [", r"\ [") + "$"
