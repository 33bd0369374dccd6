"""One tag for each word, from a fine-tuned or frozen transformer."""
