"""Numbers for a text or a pair of texts, from a fine-tuned transformer."""
