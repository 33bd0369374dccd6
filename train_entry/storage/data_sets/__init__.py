"""Hugging Face data sets: saved folders, clones of repositories, and repositories on the hub."""
