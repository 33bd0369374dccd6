"""The training loop and the named things that it calls."""
