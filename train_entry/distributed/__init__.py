"""Processes and devices: collectives, and how a model is laid out over the ranks."""
