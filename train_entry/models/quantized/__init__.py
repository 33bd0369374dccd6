"""Checkpoints with quantised weights, which podtrain expands on loading or else refuses."""
