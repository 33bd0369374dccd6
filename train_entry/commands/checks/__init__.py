"""The parts of `validate` that need torch."""
