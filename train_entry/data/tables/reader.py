"""Reads tables from CSV, TSV, JSON, Parquet, Arrow and Excel files, and from lines that start with a label."""

from collections.abc import Iterator, Sequence

from train_entry.data.files import Format, data_files, detect_format
from train_entry.data.reading import refuse_or_warn
from train_entry.data.tables.delimited import possible_headers, read_delimited
from train_entry.data.tables.json_rows import read_json_array, read_json_lines
from train_entry.data.tables.label_lines import has_label_lines, read_label_lines
from train_entry.data.tables.rows import Request, Row, TableData, TableLayout, Tally
from train_entry.data.tables.workbooks import read_workbook, sheet_headings
from train_entry.data.text import first_lines, read_lines, read_text
from train_entry.errors import InputError, listed, quoted
from train_entry.storage import Location

_LOOK_AHEAD_LINES = 1000
_SPLITS = {"train": "train", "val": "val", "dev": "val", "valid": "val", "validation": "val", "test": "test"}


def read_table(
    path: Location, config: TableData, inputs: Sequence[str], labels: Sequence[str], labelled: bool
) -> Iterator[Row]:
    """Streams the rows of every file that `path` names, in order.

    `inputs` and `labels` name the wanted columns. Unless `labelled`, only the `inputs` must exist, and empty rows are
    kept, so that predictions line up with the file.
    """
    split_column = config.split_column_for(path, labelled)
    split_columns = [split_column] if split_column else []
    request = Request(config, inputs, labels if labelled else (), split_columns, every_row=not labelled)
    has_rows, empty = False, Tally()
    for file in data_files(path):
        row, unfilled = None, list(inputs)
        for row in read_rows(file, detect_format(file, config.encoding), request):
            has_rows = True
            if unfilled:
                unfilled = [column for column in unfilled if isinstance(row[column], str) and not row[column].strip()]
            if split_column:
                assign_split(row, split_column, labels)
                if len(labels) == 1 and getattr(config, "multi_label", False):  # an empty cell then means no label
                    row.is_labelled = True
            elif not labelled:
                row.is_labelled = False
                for column in inputs:
                    if row[column] not in (None, ""):
                        break
                else:
                    empty.add(row.file, row.line)
            yield row
        if labelled and row and unfilled:
            others = [name for name in row.cells if name != row.names[unfilled[0]]]
            refuse_or_warn(
                f"{file}: the column {quoted(unfilled[0])} is empty in every row. "
                f"Fill it, or name another. The other columns are: {listed(others)}."
            )
    if not has_rows:
        raise InputError(f"{path} has no rows.")
    empty.warn("are empty, and are kept in their places.")


def read_rows(file: Location, kind: Format, request: Request) -> Iterator[Row]:
    """Returns the stream of one file's rows, from the reader of its format."""
    if kind in ("parquet", "arrow"):
        from train_entry.data.tables.columnar import read_columnar  # which imports pyarrow

        return read_columnar(file, kind == "parquet", request)
    if kind == "xlsx":
        return read_workbook(file, request)
    if kind == "json array":
        return read_json_array(str(file), read_text(file, request.layout.encoding), request.columns)
    if kind == "json lines":
        return read_json_lines(str(file), read_lines(file, request.layout.encoding), request.columns)
    opening = first_lines(file, request.layout.encoding, _LOOK_AHEAD_LINES)
    if has_label_lines(opening, request):
        return read_label_lines(file, opening, request)
    return read_delimited(file, opening, request)


def possible_headings(file: Location, kind: Format, layout: TableLayout) -> list[list[str]]:
    """Returns each list of names that may be the header of a text table, a workbook, or a Parquet or Arrow file."""
    if kind in ("parquet", "arrow"):
        from train_entry.data.tables.columnar import column_names

        return [column_names(file, kind == "parquet")]
    if kind == "xlsx":
        return sheet_headings(file, layout)
    opening = first_lines(file, layout.encoding, _LOOK_AHEAD_LINES)
    return [header.names for header in possible_headers(opening, layout)]


def assign_split(row: Row, column: str, labels: Sequence[str]) -> Row:
    """Gives the row the split that `column` names, and returns it. A test row with empty `labels` is unlabelled."""
    row.split = _SPLITS.get(str(row[column]).strip().lower())
    if row.split is None:
        raise row.error(f"{column} must be train, val, dev, valid, validation or test, not {quoted(row[column])}.")
    # Shared tasks often withhold the labels of their test rows.
    row.is_labelled = row.split != "test" or any(row[label] not in (None, "", []) for label in labels)
    return row
