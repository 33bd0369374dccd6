"""Reads the label names in a data set's card, and refuses the card's loader options that podtrain does not apply."""

from collections.abc import Collection
from typing import Any

from train_entry.data.reading import refuse_or_warn
from train_entry.data.tables.rows import normalized_name
from train_entry.errors import listed
from train_entry.storage import Location
from train_entry.storage.data_sets.splits import find_split

# The options of the CSV, JSON, Parquet and text loaders that change the rows, with the values at which they do not.
_USUAL_VALUES = {
    **dict.fromkeys(("filters", "nrows", "field", "comment", "escapechar", "dialect", "converters"), ()),
    **dict.fromkeys(("na_values", "true_values", "false_values", "names", "column_names", "thousands"), ()),
    **dict.fromkeys(("skiprows", "skipfooter", "quoting"), ("0",)),
    **dict.fromkeys(("sep", "delimiter"), (",", ";", "|", "\t", "\\t")),  # which are detected
    "header": ("infer", "0"),
    "encoding": ("utf-8", "utf8", "utf-8-sig"),
    "decimal": (".",),
    "quotechar": ('"',),
    "doublequote": ("true",),
    "lineterminator": ("\n", "\r", "\r\n"),
    "sample_by": ("line",),
}
_DATA_KEYS = {
    **dict.fromkeys(("sep", "delimiter"), "separator"),
    **dict.fromkeys(("decimal", "thousands"), "decimal"),
    "features": "label_names",
    "quoting": "quoting",
    "encoding": "encoding",
}


def class_labels(path: Location, column: str) -> list[str] | None:
    """Returns the names that a data set's own description gives to the integers in a column, if it has any."""
    labels = split.class_labels if (split := find_split(path)) else {}
    return labels.get(column) or next(
        (labels[name] for name in labels if normalized_name(name) == normalized_name(column)), None
    )


def check_loader_options(path: Location, keys: Collection[str], is_lenient: bool | None = None) -> None:
    """Refuses the options in a data set's card that would change its rows. `keys` are the experiment's `data` keys."""
    options = split.loader_options if (split := find_split(path)) else {}
    data_keys = _DATA_KEYS
    if not str(options.get("header")).isdecimal():  # the files have no header, if these options say anything
        data_keys = data_keys | dict.fromkeys(("header", "names", "column_names"), "header")
    unmet = [name for name, value in options.items() if _changes_rows(name, value) and data_keys.get(name) not in keys]
    if "label_names" not in keys and split and not split.class_labels and "class_label" in str(options.get("features")):
        unmet.append("features")
    if not unmet:
        return
    advice = "Load it with datasets.load_dataset, write it with save_to_disk, and name that folder."
    if all(name in data_keys for name in unmet):
        advice = f"Say the same in {listed(dict.fromkeys(f'data.{data_keys[name]}' for name in unmet))}."
    refuse_or_warn(f"{path}: its README.md sets {listed(unmet)}, which podtrain does not apply. {advice}", is_lenient)


def _changes_rows(name: str, value: Any) -> bool:
    if not value:
        return name == "header"  # a null there says that the file has no header
    return name in _USUAL_VALUES and str(value).lower() not in _USUAL_VALUES[name]
