"""Encoded examples, as columns of arrays."""
