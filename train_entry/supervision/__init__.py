"""A node's first process, which starts torchrun, watches the workers and starts them again. It imports no torch."""
