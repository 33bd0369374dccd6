"""Streams a CSV file's texts through transformers' `pipeline`, and writes what `podtrain predict` does."""

import csv
import itertools
import json
import sys
from pathlib import Path

import transformers


def main(model: str, data: Path, output: Path, batch_size: int) -> None:
    pipeline = transformers.pipeline("text-classification", model)
    with data.open(newline="", encoding="utf-8") as source, output.open("w") as target:
        rows, again = itertools.tee(csv.DictReader(source))
        results = pipeline((row["text"] for row in again), batch_size=batch_size, truncation=True)
        for row, result in zip(rows, results, strict=True):
            print(json.dumps(row | {"prediction": result["label"], "probability": result["score"]}), file=target)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
