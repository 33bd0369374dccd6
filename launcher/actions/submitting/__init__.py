"""Checks, packs and uploads an experiment, and creates its job."""
