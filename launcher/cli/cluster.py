"""Verbs."""

import typer

verbs = typer.Typer()
