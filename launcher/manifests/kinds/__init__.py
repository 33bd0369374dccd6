"""The kinds of job that `cluster.kind` can name."""
