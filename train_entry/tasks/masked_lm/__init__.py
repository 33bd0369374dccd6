"""Masked-language-model pretraining, on text or on token files."""
