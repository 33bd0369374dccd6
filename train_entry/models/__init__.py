"""What the tasks that use transformers share."""
