"""Finds the files that a data key names."""

from train_entry.errors import InputError
from train_entry.storage import Location


def data_files(path: Location) -> list[Location]:
    """Returns the files that a path or glob names. Raises `InputError` if there are none."""
    files = path.glob()
    if not files or files[0].kind() is None:
        raise InputError(f"{path} does not exist.")
    if files[0].kind() == "directory":
        raise InputError(f"{path} is a folder. Name a file, or a pattern such as {path.name}/*.csv.")
    return files


def class_labels(path: Location, column: str) -> list[str] | None:
    """Returns the names that a data set's own description gives to the integers in a column, if it has any."""
    return None
