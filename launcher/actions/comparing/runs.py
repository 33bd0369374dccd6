"""Sets runs side by side: their best scores, and the keys in which they differ."""

import json
from collections.abc import Mapping
from typing import Any

from train_entry.config.document import flattened
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.status import Status


def compare_runs(runs: Mapping[str, RunFolder]) -> list[dict[str, Any]]:
    """Returns a row for each run, with its state, its best score and its values of the keys that differ."""
    records = {name: folder.record() or RunRecord() for name, folder in runs.items()}
    configs = {name: dict(flattened(runs[name].experiment_values())) | records[name].chosen_keys for name in runs}
    identities = {name: record.identity | record.chosen_keys for name, record in records.items()}

    def differs(key: str) -> bool:
        # Inputs are compared by content, as `submit` gives each run a path of its own.
        return len({json.dumps(identities[name].get(key, configs[name].get(key))) for name in runs}) > 1

    all_keys = dict.fromkeys(key for config in configs.values() for key in config)
    differing = [key for key in all_keys if key not in ("name", "output") and differs(key)]
    rows = []
    for name, folder in runs.items():
        status = (folder.status() or Status(state="pending")).model_dump(include={"state", "step", "best"})
        rows.append({"run": name, **status, "keys": {key: configs[name].get(key) for key in differing}})
    return rows


def as_table(rows: list[dict[str, Any]]) -> list[list[object]]:
    """Returns the rows of `compare_runs` as cells under a header."""
    keys = list(rows[0]["keys"])
    table: list[list[object]] = [["run", "state", "best", *keys]]
    for row in rows:
        best = "{metric} {value:.6g} at step {step}".format(**row["best"]) if row["best"] else "-"
        table.append([row["run"], row["state"], best, *(table_cell(row["keys"][key], digits=4) for key in keys)])
    return table


def table_cell(value: object, digits: int) -> object:
    """Returns a value as a table shows it: a dash for None, and a float to so many significant digits."""
    if value is None:
        return "-"
    return f"{value:.{digits}g}" if isinstance(value, float) else value
