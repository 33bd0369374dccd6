"""Runs side by side: their best scores, and the keys in which they differ."""

import json
from collections.abc import Mapping
from typing import Any

from train_entry.config.document import flattened
from train_entry.runs.folder import RunFolder
from train_entry.runs.status import Status


def compare(runs: Mapping[str, RunFolder]) -> list[dict[str, Any]]:
    keys = {name: dict(flattened(folder.experiment_values())) for name, folder in runs.items()}
    contents = {name: record.identity if (record := folder.record()) else {} for name, folder in runs.items()}

    def differs(key: str) -> bool:
        # Inputs are compared by content, as `submit` gives each run a path of its own.
        return len({json.dumps(contents[name].get(key, keys[name].get(key))) for name in runs}) > 1

    everything = dict.fromkeys(key for own in keys.values() for key in own)
    differing = [key for key in everything if key not in ("name", "output") and differs(key)]
    rows = []
    for name, folder in runs.items():
        status = (folder.status() or Status(state="pending")).model_dump(include={"state", "step", "best"})
        rows.append({"run": name, **status, "keys": {key: keys[name].get(key) for key in differing}})
    return rows


def as_table(rows: list[dict[str, Any]]) -> list[list[object]]:
    keys = list(rows[0]["keys"])
    table: list[list[object]] = [["run", "state", "best", *keys]]
    for row in rows:
        best = "{metric} {value:.6g} at step {step}".format(**row["best"]) if row["best"] else "-"
        values = [row["keys"][key] for key in keys]
        table.append(
            [
                row["run"],
                row["state"],
                best,
                *("-" if v is None else f"{v:.4g}" if isinstance(v, float) else v for v in values),
            ]
        )
    return table
