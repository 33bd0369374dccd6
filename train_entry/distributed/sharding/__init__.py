"""`train.shard`: each rank keeps a piece of the weights, the gradient and the optimizer's state."""
