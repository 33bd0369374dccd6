"""Keeps a sweep that outlives an upgrade from ranking scores that cannot be compared."""

from train_entry.errors import Refused, listed
from train_entry.runs.folder import RunFolder
from train_entry.runs.old_records import has_outdated_scores


def check_same_rules(finished: list[RunFolder], task: str) -> None:
    """Raises `Refused` if some of the trials have outdated scores, and others do not."""
    manifests = {str(run.root): manifest for run in finished if (manifest := run.checkpoints.newest())}
    outdated = [name for name, manifest in manifests.items() if has_outdated_scores(manifest.state["progress"], task)]
    if outdated and len(outdated) < len(manifests):
        raise Refused(
            "This release may write or score this sweep's examples differently from the one that trained "
            f"{listed(outdated)}, so the scores cannot be compared. Move those away, and the sweep runs them again."
        )
