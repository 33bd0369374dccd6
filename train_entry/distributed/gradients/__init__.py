"""Sums the gradients of a step over micro-batches and ranks."""
