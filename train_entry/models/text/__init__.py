"""Turns text into the token sequences that models take."""
