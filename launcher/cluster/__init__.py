"""This layer talks to the Kubernetes API. It knows nothing of run folders or of a run's state."""
