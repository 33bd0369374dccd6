"""Writes the demo's data: docstrings of Python's standard library, labelled by their package."""

import ast
import csv
import itertools
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

PACKAGES = ["asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "urllib", "xml"]
SPLITS = ["train", "train", "val", "train", "train", "test", "train"]


def docstrings(package: str) -> Iterator[str]:
    """Yields the first 40 words of each function's and class's docstring in a package, outside its tests."""
    for file in sorted((Path(sysconfig.get_path("stdlib")) / package).rglob("*.py")):
        if "test" not in file.parent.parts[-2:]:
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    yield " ".join((ast.get_docstring(node) or "").split()[:40])


def main(target: Path) -> None:
    # Each text once, so that none is in both the training and the validation data.
    rows = {text: package for package in PACKAGES for text in docstrings(package) if len(text.split()) >= 5}
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(["text", "package", "split"])
        csv.writer(file).writerows((*row, split) for row, split in zip(rows.items(), itertools.cycle(SPLITS)))
    print(f"Wrote {len(rows):,} docstrings to {target}.", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
