"""podtrain's trainable for Ray Tune. This module needs the extra `ray`."""

from train_entry.ray_tune import ExperimentTrainable

__all__ = ["ExperimentTrainable"]
