"""The stages by which a task's model becomes the one that trains."""
