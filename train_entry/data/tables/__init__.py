"""Tables in CSV, TSV, JSON, Parquet, Arrow and Excel files. `read_table` streams their rows."""

from train_entry.data.tables.cells import Numbers, as_label, label_of, text_of
from train_entry.data.tables.reader import (
    ONE_OR_MORE,
    ColumnName,
    Columns,
    TableData,
    check_are_distinct,
    layout_keys,
    read_rows,
    read_table,
    with_split,
)
from train_entry.data.tables.rows import Request, Row, Tally, find_columns, folded

__all__ = [
    "ONE_OR_MORE",
    "ColumnName",
    "Columns",
    "Numbers",
    "Request",
    "Row",
    "TableData",
    "Tally",
    "as_label",
    "check_are_distinct",
    "find_columns",
    "folded",
    "label_of",
    "layout_keys",
    "read_rows",
    "read_table",
    "text_of",
    "with_split",
]
