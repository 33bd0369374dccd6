"""Writes a trained model as a plain one, to serve or to publish."""
