"""The memory that a transformer trains in, by which a run cuts its steps and `validate` checks a plan."""
