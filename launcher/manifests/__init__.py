"""From an experiment to Kubernetes objects. Nothing here reads a store or talks to a cluster."""
