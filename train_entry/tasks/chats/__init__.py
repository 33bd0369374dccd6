"""Writes chats through a template, finds their targets, and parses what a model answers."""
