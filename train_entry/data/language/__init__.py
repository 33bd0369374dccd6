"""Reads the data of language models: documents, completions and chats."""
