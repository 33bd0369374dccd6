"""Corpora that are already tokenized. `pairs.py` reads and writes their files."""
