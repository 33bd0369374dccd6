"""Scorers for the tests' experiments."""

import os

seen = []


def recorded(**arguments):
    seen.append(arguments)
    return [1.0] * len(arguments["completions"])


def is_right(completions, references):
    return [completion == reference for completion, reference in zip(completions, references, strict=True)]


def thirds(prompts):
    """Floats whose sum depends on their order, and None for some rows."""
    return [None if len(str(prompt)) % 3 == 0 else 1e8 ** (len(str(prompt)) % 2) / 3 for prompt in prompts]


def nothing(completions):
    return [None] * len(completions)


def fragile(completions, references):
    """Passes the trial on references, and fails on the last rank for what a model writes."""
    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if completions != references and is_last_rank and os.environ.get("SCORER_FAILS"):
        raise ZeroDivisionError("no answer")
    return [0.5] * len(completions)
