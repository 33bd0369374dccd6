"""Sentences with a tag for each word. `reader.read_sentences` streams them from a file of any format."""
