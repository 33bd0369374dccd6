"""Takes a process from its start to a loop that is ready to train."""
