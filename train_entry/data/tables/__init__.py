"""Tables in CSV, TSV, JSON, Parquet, Arrow and Excel files. `reader.read_table` streams their rows."""
