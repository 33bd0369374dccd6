"""Saves and loads checkpoints, and exports the best model."""
