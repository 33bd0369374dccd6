"""`download` copies a run's best model to a folder."""

from train_entry.config.document import flattened
from train_entry.errors import InputError, listed
from train_entry.runs.folder import RunFolder
from train_entry.runs.inputs import canonical_url
from train_entry.runs.model_card import CARD
from train_entry.storage import Location


def download_model(run: RunFolder, target: Location) -> None:
    """Copies the best model to `target`, where it replaces only an earlier download that the run does not need."""
    present = target.names()
    if CARD not in present and (clashes := [name for name in run.models.current().files if name in present]):
        raise InputError(f"{target} already holds {listed(clashes)}. Choose another folder.")
    if CARD in present:
        _check_is_only_a_download(run, Location(canonical_url(target), target.endpoint))
    run.models.fetch(target)


def _check_is_only_a_download(run: RunFolder, target: Location) -> None:
    if target.name == "model" and RunFolder(target.parent).exists():
        raise InputError(f"{target} is the model of the run in {target.parent}. Choose another folder.")
    for key, value in flattened(run.experiment_values()):
        if isinstance(value, str) and "/" in value and canonical_url(Location(value)) == target.url:
            raise InputError(f"{target} is this run's {key}, which it would replace. Choose another folder.")
