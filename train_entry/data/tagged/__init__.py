"""Reads sentences whose words have tags."""
