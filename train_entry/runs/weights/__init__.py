"""The weights in a run folder: checkpoints, the best model, and an adapter's base."""
