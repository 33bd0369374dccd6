"""The base classes and the key checks of the tasks with a transformers model."""
