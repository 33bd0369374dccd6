"""Finds runs, trains them on this machine, and works on their folders."""
