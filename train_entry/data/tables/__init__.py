"""Reads tables: CSV, TSV, JSON, Parquet, Arrow and Excel."""
