"""Keeps a sweep that outlives an upgrade from ranking scores that different rules gave."""

from collections.abc import Iterable

from train_entry.errors import Refused, listed
from train_entry.pod_contract import VERSION
from train_entry.runs.folder import RunFolder


def check_same_rules(finished: Iterable[RunFolder]) -> None:
    """Raises `Refused` if a trial shows that this release writes or scores the data otherwise than an earlier one did.

    `train_entry/training/evaluation/rules_version.py` says what the rules are.
    """
    versions = {run: _rules_version(run) for run in finished}
    newest = max(versions.values(), default=1)
    behind = (run for run, version in versions.items() if version < newest)
    if outdated := [str(run.root) for run in behind if (record := run.record()) and record.first_version != VERSION]:
        raise Refused(
            "This release writes or scores this sweep's examples differently from the one that trained "
            f"{listed(outdated)}, so the scores cannot be compared. Move those away, and the sweep runs them again."
        )


def _rules_version(run: RunFolder) -> int:
    manifest = run.checkpoints.newest()
    return int(manifest.state["progress"].get("rules_version", 1)) if manifest else 1
