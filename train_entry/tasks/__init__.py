"""The task interface and the built-in tasks."""
