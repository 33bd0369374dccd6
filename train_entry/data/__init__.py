"""Readers of data files. Imports no torch."""
