"""The first process of a pod, which starts torchrun and decides what its end means. Imports no torch."""
