"""Tables in CSV, TSV, JSON, Parquet, Arrow and Excel files. `read_table` streams their rows."""

from train_entry.data.tables.cells import Numbers, as_label, label_of, text_of
from train_entry.data.tables.reader import (
    ONE_OR_MORE,
    ColumnName,
    Columns,
    TableData,
    TableLayout,
    assign_split,
    check_are_distinct,
    layout_keys,
    possible_headings,
    read_rows,
    read_table,
)
from train_entry.data.tables.rows import Request, Row, Tally, find_columns, normalized_name

__all__ = [
    "ONE_OR_MORE",
    "ColumnName",
    "Columns",
    "Numbers",
    "Request",
    "Row",
    "TableData",
    "TableLayout",
    "Tally",
    "as_label",
    "assign_split",
    "check_are_distinct",
    "find_columns",
    "label_of",
    "layout_keys",
    "normalized_name",
    "possible_headings",
    "read_rows",
    "read_table",
    "text_of",
]
