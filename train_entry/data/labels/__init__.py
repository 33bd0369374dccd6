"""The labels of examples, and the keys that say what they mean."""
