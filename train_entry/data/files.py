"""Finds the files that a data key names, and detects the format of each."""

import re
from typing import Literal

from train_entry.data.reading import watch_for_changes
from train_entry.data.text import extension, read_text
from train_entry.errors import InputError
from train_entry.storage import Location
from train_entry.storage.data_sets.repository import check_is_no_pointer
from train_entry.storage.data_sets.splits import fetch_if_on_hub, find_split

Format = Literal["parquet", "arrow", "xlsx", "json array", "json lines", "text"]

_JSON_EXTENSIONS = ("jsonl", "ndjson", "json")
_OPENING_CHARACTERS = 1000


def data_files(path: Location) -> list[Location]:
    """Returns the files that a path, a glob or a data set's split names. Raises `InputError` if there are none.

    Files on the Hugging Face hub are fetched, and their copies returned.
    """
    if split := find_split(path):
        return split.repository.files(split.data)
    files = fetch_if_on_hub(path).glob()
    if not files or (kind := files[0].kind()) is None:
        raise InputError(f"{path} does not exist.")
    if kind == "directory":
        raise InputError(f"{path} is a folder. Name a file, or a pattern such as {path.name}/*.csv.")
    if files[0].is_local:
        check_is_no_pointer(files[0])
    return files


def detect_format(file: Location, encoding: str | None) -> Format:
    """Returns the file's format. CSV, CoNLL and plain lines are all "text", which each reader tells apart itself."""
    with watch_for_changes(file), file.open() as raw:
        start = raw.read(8)
    suffix = file.name.lower().rpartition(".")[2]
    if start.startswith(b"PAR1\x15") or suffix in ("parquet", "pq"):
        return "parquet"
    if start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if start.startswith(b"PK\x03\x04"):
        return "xlsx"
    opening = ""
    for text in read_text(file, encoding, quiet=True):
        opening = (opening + text).lstrip("\ufeff").lstrip()
        if len(opening) >= _OPENING_CHARACTERS:
            break
    if re.match(r'\[\s*\{\s*"', opening) or (opening.startswith("[") and extension(file) in _JSON_EXTENSIONS):
        return "json array"
    if extension(file) in _JSON_EXTENSIONS or re.match(r'\{("| +"[^"\n]*" *:)', opening):
        return "json lines"
    return "text"
