"""The experiment file: reading it, and its typed sections. Imports no torch."""
