"""The base class, the key checks and the text rows of the tasks with a transformers model."""
