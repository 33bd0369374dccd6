"""Reads and writes token files, which hold a corpus that is already tokenized."""
