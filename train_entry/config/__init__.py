"""The experiment file's reader and its typed sections. This package imports no torch."""
