"""Faster forms of a transformer's layers, which give the stock modules' results but for rounding."""
