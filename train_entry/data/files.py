"""Finds the files that a data key names."""

from train_entry.data.tables.rows import folded
from train_entry.errors import InputError
from train_entry.storage import Location
from train_entry.storage.data_sets.repository import check_is_no_pointer
from train_entry.storage.data_sets.splits import fetched, find_split


def data_files(path: Location) -> list[Location]:
    """Returns the files that a path, a glob or a data set's split names. Raises `InputError` if there are none.

    Files on the Hugging Face hub are fetched, and their copies returned.
    """
    if split := find_split(path):
        return split.repository.files(split.data)
    files = fetched(path).glob()
    if not files or (kind := files[0].kind()) is None:
        raise InputError(f"{path} does not exist.")
    if kind == "directory":
        raise InputError(f"{path} is a folder. Name a file, or a pattern such as {path.name}/*.csv.")
    if files[0].is_local:
        check_is_no_pointer(files[0])
    return files


def class_labels(path: Location, column: str) -> list[str] | None:
    """Returns the names that a data set's own description gives to the integers in a column, if it has any."""
    labels = split.class_labels if (split := find_split(path)) else {}
    return labels.get(column) or next((labels[name] for name in labels if folded(name) == folded(column)), None)
