"""Writes chats through a template, finds their targets, and parses what a model answers.

`choose_template` sets a tokenizer up when a run starts, and a `ChatFormat` then does the rest.
"""
