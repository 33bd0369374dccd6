"""The run folder: what is stored, and who may write it. Imports no torch."""
