"""Validation, scoring and the choice of the best model."""
