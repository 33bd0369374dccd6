"""The verbs that watch and steer jobs on a cluster."""
