"""Memory, speed and checkpoint stall of `train.shard`, on a Llama of 341 million weights."""
