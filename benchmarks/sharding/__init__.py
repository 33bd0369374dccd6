"""Memory, speed and checkpoint stall of `train.shard`."""
