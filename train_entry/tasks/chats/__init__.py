"""Writes chats through a template, finds their targets, and parses what a model answers.

A task calls `choose_template` when its run starts, and then holds a `ChatFormat`.
"""
