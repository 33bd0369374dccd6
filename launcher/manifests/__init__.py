"""This layer turns an experiment into Kubernetes objects. Nothing here reads a store or talks to a cluster."""
