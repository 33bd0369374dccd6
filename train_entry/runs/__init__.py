"""The run folder: what is stored in it, and who may write it. This package imports no torch."""
