"""The work of `validate --data --row`, which shows one row of the data as the model gets it."""
