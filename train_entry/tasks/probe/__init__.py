"""A small head on a frozen language model, or on numeric columns."""
