"""The base classes of the tasks with a transformers model."""
